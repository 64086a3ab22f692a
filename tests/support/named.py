"""Predictions whose classes have awkward names."""

import numpy as np

from tests.support.files import per_class
from tests.support.models import simulate

LOGITS, LABELS = simulate(0, temperature=2, bias=1)
LOGITS = np.float64(LOGITS)
NAMES = ["<b>", "$x$", "[red]", "=1+1"]
IDS = [f"{row:05}" for row in range(len(LABELS))]
NAMED = {"id": IDS} | per_class("logit_", LOGITS, NAMES) | {"label": np.take(NAMES, LABELS)}
