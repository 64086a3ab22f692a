"""The private parts of `python -m experiments.theory`."""
