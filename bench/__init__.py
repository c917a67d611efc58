"""Hawser's benchmarks. Each figure is measured in the same run as its peer: another tool, or a reference case."""
