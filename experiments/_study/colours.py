"""The colours of the experiments' plots."""

BLUE, RED, GREY = "#2166ac", "#b2182b", "#777777"
