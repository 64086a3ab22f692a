"""Files of predictions, and the reader without the commands around it."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tsmix._src.io.predictions.load import hints, load_predictions
from tsmix._src.io.predictions.options import ReadOptions
from tsmix._src.io.predictions.source import open_sheet


def read(path, **options):
    chosen = ReadOptions(**options)
    with open_sheet(str(path), hints(chosen)) as sheet:
        return load_predictions(str(path), sheet, chosen, lambda _: None)


def per_class(prefix, scores, names=None):
    return {f"{prefix}{name}": x for name, x in zip(names or range(99), scores.T, strict=False)}


def encode(suffix, columns, **dialect):
    """`columns` maps names to arrays."""
    plain = {name: np.asarray(values).tolist() for name, values in columns.items()}
    rows, binary, text = list(zip(*plain.values(), strict=False)), io.BytesIO(), io.StringIO()
    if suffix == "npz":
        np.savez(binary, **columns)
    elif suffix == "parquet":
        pq.write_table(pa.table(plain), binary, row_group_size=100)
    elif suffix == "jsonl":
        text.writelines(json.dumps(dict(zip(plain, row, strict=True))) + "\n" for row in rows)
    else:
        options = {"delimiter": "\t" if suffix == "tsv" else ",", "lineterminator": "\n"} | dialect
        csv.writer(text, **options).writerows([plain, *rows])
    return binary.getvalue() or text.getvalue().encode()


def write(path, columns):
    path.write_bytes(encode(path.suffix[1:], columns))
    return path
