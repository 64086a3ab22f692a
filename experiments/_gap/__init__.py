"""The logit gap around training points: the paper's Figure 3."""
