"""Behind `python -m experiments.overlap`."""
