"""The benchmarks. Each module measures one subject, and returns its figures."""
