"""The tables and figures of the manual, made from the results in docs/results."""
