"""`tsmix export`."""

import argparse

import numpy as np

from tsmix._src.atomic import replacing
from tsmix._src.calibrators.methods import find_method
from tsmix._src.cli import files
from tsmix._src.console.tables import print_report
from tsmix._src.io.calibrator_format import read_calibrator
from tsmix._src.serving.onnx_graph import INPUT, OUTPUT, to_onnx


def run(flags: argparse.Namespace) -> None:
    files.require_output(flags, "out")
    if not flags.out.lower().endswith(".onnx"):
        raise ValueError(f"--out {flags.out}: the output is ONNX, so its name must end in .onnx")
    calibrator = read_calibrator(flags.calibrator, lambda stored: np.dtype(np.float32))
    try:
        model = to_onnx(calibrator)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"export needs {error.name}; install tsmix with its extra: pip install '.[onnx]'"
        ) from error
    with replacing(flags.out) as file:
        file.write(model)
    shape = f"float32 [batch, {calibrator.num_classes or 'classes'}]"
    label = find_method(calibrator.method).label
    print_report([f"Wrote {label} to {flags.out}: from {INPUT} to {OUTPUT}, both {shape}."])
