"""The benchmarks of `python -m experiments.speed`. Nothing here is public."""
