"""Files of predictions, and the reader without the commands around it."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tsmix


def read(path, **options):
    return tsmix.read_predictions(path, require_labels=True, require_support=True, **options)


def load(folder, content, **options):
    (folder / "file").write_bytes(content.encode() if isinstance(content, str) else content)
    return read(folder / "file", **options)


def per_class(prefix, scores, names=None):
    return {f"{prefix}{name}": x for name, x in zip(names or range(99), scores.T, strict=False)}


def encode(suffix, columns, **dialect):
    """`columns` maps names to arrays."""
    plain = {
        name: [x.tolist() if isinstance(x, np.ndarray | np.generic) else x for x in values]
        for name, values in columns.items()
    }
    rows, binary, text = list(zip(*plain.values(), strict=False)), io.BytesIO(), io.StringIO()
    if suffix == "npz":
        np.savez(binary, **columns)
    elif suffix == "parquet":
        pq.write_table(pa.table(plain), binary, row_group_size=100)
    elif suffix == "jsonl":
        text.writelines(json.dumps(dict(zip(plain, row, strict=True))) + "\n" for row in rows)
    elif suffix == "json":
        json.dump([dict(zip(plain, row, strict=True)) for row in rows], text, indent=1)
    else:
        options = {"delimiter": "\t" if suffix == "tsv" else ",", "lineterminator": "\n"} | dialect
        csv.writer(text, **options).writerows([plain, *rows])
    return binary.getvalue() or text.getvalue().encode()


def write(path, columns):
    path.write_bytes(encode(path.suffix[1:], columns))
    return path


def halving(num_classes=2, biases=None, **fields):
    """A temperature of 2, which takes the probabilities 0.9 and 0.1 to 0.75 and 0.25."""
    method, params = "temperature", {"temperature": 2}
    if biases is not None:
        method = "temperature_bias"
        params = {"bias": biases, "scale": 0.5, "unit": 1, "smoothing": 0}
    params = {name: np.asarray(value, np.float64) for name, value in params.items()}
    return tsmix.Calibrator(params, np.int32(0), method, num_classes, **fields)
