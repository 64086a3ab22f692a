"""What a command's flags ask of a file's rows."""

import argparse

import numpy as np

from tsmix._src.audit import audit
from tsmix._src.audit.figures import Figures
from tsmix._src.audit.groups import as_groups
from tsmix._src.console.progress import stage
from tsmix._src.io.predictions.contents import PredictionFile


def scope_of(data: PredictionFile, flags: argparse.Namespace) -> audit.Scope:
    names = data.classes or np.arange(data.scores.shape[1]) + flags.first_label
    event = None if flags.positive_class is None else data.event
    groups = None if data.groups is None else as_groups(data.groups, data.groups.shape)
    return audit.Scope.of(data, list(names), flags.mode, event, flags.bins, groups)


def measure(data: PredictionFile, scope: audit.Scope, seed: int | None = None) -> Figures:
    with stage("Scoring") as progress:
        return audit.measure(data, scope, seed, progress)
