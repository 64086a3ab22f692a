"""The colours of every plot."""

BLUE, RED, GREY = "#2166ac", "#b2182b", "#777777"
