"""Pickles from release 0.1.0 look for the classifier in `estimators.classifier`."""

import sys

from tsmix._src.adapters import classifier

sys.modules[f"{__name__}.classifier"] = classifier
