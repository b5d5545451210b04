"""Speed and memory measurements. Run `python -m benchmarks --help` from the repository root."""
