import importlib.util
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.files import write
from tests.support.named import IDS, LOGITS, NAMED, NAMES


def test_control_characters_do_not_reach_the_terminal(run):
    Path("x.csv").write_text("prob_a\x1b[2J,prob_b,label\n0.5,0.5,c\n")
    assert "\x1b" not in run("evaluate", "x.csv", code=2)


def test_standard_streams_and_a_light_help(python, run):
    run("fit", "named.csv", "--out", "c.json")
    piped = python(
        "-m", "tsmix", "apply", "c.json", "-", "--out", "-", input=Path("named.csv").read_text()
    )
    run("apply", "c.json", "named.csv", "--out", "out.csv")
    assert piped.stdout == Path("out.csv").read_text() and "standard input" in piped.stderr
    helped = python("-X", "importtime", "-m", "tsmix", "--help")
    assert "diagnose" in helped.stdout and not re.search(r"\| +(jax|pyarrow|rich)\n", helped.stderr)


def test_evaluate_loads_neither_other_formats_nor_other_commands(python, run):
    write(Path("x.npz"), NAMED)
    done = python("-X", "importtime", "-m", "tsmix", "evaluate", "x.npz")
    assert done.returncode == 0
    assert not re.search(r"chardet|clevercsv|parquet|analysis\.(diagnose|compare)", done.stderr)


COMMANDS = """
import shlex, sys
from tsmix._src.cli.main import main

for line in sys.stdin:
    assert main(shlex.split(line)) == 0, line
    unwanted = {"jax", "pandas"} | ({"scipy"} if line.startswith("evaluate") else set())
    assert not unwanted & set(sys.modules), (line, unwanted & set(sys.modules))
"""


def test_no_command_imports_jax_or_pandas(python, run):
    paths = [f"x.{suffix}" for suffix in ("csv", "jsonl", "parquet", "npz")]
    columns = {"pred": np.take(NAMES, LOGITS.argmax(1)), "patient_id": np.arange(len(IDS)) // 2}
    for path in paths:
        write(Path(path), NAMED | columns)
    write(Path("y.csv"), {"id": IDS[::-1], "label": NAMED["label"][::-1]})
    times = pa.array(range(len(IDS)), pa.timestamp("ns", "UTC"))
    table = {"at": times, "logits": [{"type": 1, "values": x} for x in LOGITS.tolist()]}
    pq.write_table(pa.table(table), "nested.parquet")
    lines = [
        *(f"evaluate {path} --by pred --labels y.csv" for path in paths),
        "fit x.npz --out c.json",
        *(f"apply c.json {path} --out out-{path}" for path in [*paths, "nested.parquet"]),
        "diagnose x.csv --html r.html",
        "compare x.parquet out-x.jsonl",
        *(["export c.json --out c.onnx"] if importlib.util.find_spec("ndonnx") else []),
    ]
    done = python("-c", COMMANDS, input="\n".join(lines))
    assert done.returncode == 0, done.stderr
