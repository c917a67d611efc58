"""What the benchmarks run on: sandboxes with data, workloads, simulated ships and the peers' formats."""
