"""What a user waits for: first calls and whole commands, each in a fresh process."""

import dataclasses
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import tsmix
from experiments._speed.timing import installed, overconfident_model, run_python
from tsmix._src.console.command import note
from tsmix._src.console.tables import Table

_LARGE = 10**8  # bytes of a file, from which a job is run only once
_LOAD = """
import sys, time, numpy as np
file = np.load(sys.argv[1])
logits, labels = file["logits"], file["labels"]
"""
_SHAPES = """
import mmap, tsmix
for count in range(1, 1001):
    classes = 2 + count % 9
    rows = np.flatnonzero(labels < classes)[: 200 + count]
    own = logits[rows, :classes]
    tsmix.apply_calibrator(tsmix.fit_calibrator(own, labels[rows], method="auto"), own)
    if count in (10, 100, 1000):
        maps, pages = len(list(open("/proc/self/maps"))), open("/proc/self/statm").read().split()[1]
        print(count, maps, int(pages) * mmap.PAGESIZE, end=",")
print()
"""


@dataclasses.dataclass(frozen=True)
class Job:
    """A process that is given a file. With `times_itself`, it prints the seconds that count."""

    name: str
    arguments: Sequence[object]
    times_itself: bool = False
    checkout: Path | None = None


def _call(name: str, imports: str, statement: str) -> Job:
    timed = f"start = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    return Job(name, ["-c", f"{_LOAD}{imports}\n{timed}"], times_itself=True)


def _command(*words: object) -> Job:
    return Job(f"tsmix {words[0]}", ["-m", "tsmix", *words])


_AUTO = _call(
    "auto", "from tsmix import fit_calibrator", "fit_calibrator(logits, labels, method='auto')"
)
_DIAGNOSE = _call("diagnose", "from tsmix import diagnose", "diagnose(logits, labels)")
_SMS = _call(
    "structured matrix scaling",
    "from probmetrics.calibrators import SMSCalibrator\nfrom scipy.special import softmax",
    "SMSCalibrator().fit(softmax(logits.astype(float), axis=1), labels)",
)
# What CalibratedClassifierCV(method="temperature") runs, less its cross-validation.
_TEMPERATURE = _call(
    "scikit-learn's temperature",
    "from sklearn.calibration import _TemperatureScaling",
    "_TemperatureScaling().fit(logits, labels)",
)
_SCRIPT = Job("the script", _TEMPERATURE.arguments)
_OUR_SCRIPT = Job(
    "A script with fit_temperature",
    ["-c", f"{_LOAD}import tsmix\ntsmix.fit_temperature(logits, labels)"],
)
_CLASSIFIERS = [
    _call(
        name,
        f"from sklearn.linear_model import LogisticRegression\nfrom {module} import {name}",
        f"{name}(LogisticRegression()).fit(logits, labels).predict_proba(logits)",
    )
    for module, name in (
        ("tsmix.sklearn", "CalibratedClassifier"),
        ("sklearn.calibration", "CalibratedClassifierCV"),
    )
]
_READ_CSV = """
import sys, time, pyarrow.csv
start = time.perf_counter()
pyarrow.csv.read_csv(sys.argv[1])
print(time.perf_counter() - start)
"""


class Bench:
    """Writes predictions of a wanted size, from real ones with as many classes if it has them."""

    def __init__(self, files: Sequence[Path], repeats: int) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        self._repeats = repeats
        self._real = {}
        for file in files:
            data = tsmix.load_predictions(file)
            if "labels" not in data or data["labels"].ndim > 1:
                raise ValueError(f"{file}: the peers need one label a row")
            self._real[data["logits"].shape[1]] = data["logits"], data["labels"]

    def write(self, rows: int, classes: int, suffix: str = "npz", **columns: np.ndarray) -> Path:
        """A real file is shuffled, since it may be sorted by class, and repeated if it is short."""
        if classes in self._real:
            logits, labels = self._real[classes]
            chosen = np.resize(np.random.default_rng(0).permutation(len(labels)), rows)
            logits, labels = logits[chosen], labels[chosen].astype(np.int32)
        else:
            logits, labels = overconfident_model(rows, classes)
        path = self.folder / f"predictions.{suffix}"
        if suffix == "npz":
            np.savez(path, logits=logits, labels=labels, **columns)  # type: ignore[arg-type]
        else:
            named = {f"logit_{index}": column for index, column in enumerate(logits.T)}
            pyarrow.csv.write_csv(pa.table(named | {"label": labels}), path)
        return path

    def measure(self, path: Path, *jobs: Job) -> list[tuple[float, float]]:
        """Each job's median seconds and peak gigabytes. They take turns."""
        note(f"Timing {', '.join(job.name for job in jobs)}")
        turns = []
        for _ in range(1 if path.stat().st_size > _LARGE else self._repeats):
            for job in jobs:
                run = run_python([*job.arguments, path], job.checkout)
                seconds = float(run.last_line) if job.times_itself else run.seconds
                turns.append((seconds, run.gigabytes))
        return np.median(np.reshape(turns, (-1, len(jobs), 2)), axis=0).tolist()

    def versus(self, rows: int, classes: int, peer: Job, *ours: Job) -> list[list[str]]:
        theirs, *own = self.measure(self.write(rows, classes), peer, *ours)
        source = "real" if classes in self._real else "simulated"
        lines = []
        for job, (seconds, peak) in zip(ours, own, strict=True):
            figures = seconds, theirs[0], seconds / theirs[0], peak, theirs[1]
            work = f"{job.name}, {rows:,} x {classes:,} ({source})"
            lines.append([work, peer.name, *(f"{x:.2f}" for x in figures)])
        return lines


_HEADER = "", "Against", "Ours, s", "Its, s", "Ours / its", "Our GB", "Its GB"


def time_calibrators(bench: Bench) -> list[Table]:
    rows = bench.versus(10_000, 100, _SMS, _AUTO) if installed("probmetrics") else []
    if installed("sklearn"):
        rows += bench.versus(5_000, 2, _CLASSIFIERS[1], _CLASSIFIERS[0])
        rows += bench.versus(50_000, 1_000, _TEMPERATURE, _AUTO, _DIAGNOSE)
    tables = [Table("The first call in a process, after its imports", _HEADER, rows)]
    if Path("/proc/self/maps").exists():
        note("Fitting 1,000 shapes")
        run = run_python(["-c", _LOAD + _SHAPES, bench.write(10_000, 10)])
        marks = (map(int, mark.split()) for mark in run.last_line.split(",")[:-1])
        body = [[f"{count:,}", f"{maps:,}", f"{size / 1e9:.3f}"] for count, maps, size in marks]
        header = "Shapes so far", "Memory maps", "Memory, GB"
        tables.append(Table("A process that fits and applies auto to 1,000 shapes", header, body))
    return tables


def time_processes(bench: Bench, baseline: Path | None) -> Table:
    fit = _command("fit", "--method", "auto", "--out", bench.folder / "calibrator.json")
    evaluate = _command("evaluate")
    rows = []
    if installed("sklearn"):
        rows += bench.versus(10_000, 100, _SCRIPT, fit, _command("diagnose"))
        rows += bench.versus(10_000, 10, _SCRIPT, evaluate, _OUR_SCRIPT)
    calibrator = bench.folder / "for-monitor.json"
    run_python([*_command("fit", "--out", calibrator).arguments, bench.write(10_000, 10)])
    rows += bench.versus(1_000_000, 10, evaluate, _command("monitor", calibrator))
    if baseline is not None:
        other = Job("the baseline", evaluate.arguments, checkout=baseline)
        rows += bench.versus(10_000_000, 10, other, evaluate)
    return Table("Whole processes; the script fits scikit-learn's temperature", _HEADER, rows)


def time_commands(bench: Bench) -> Table:
    evaluate = _command("evaluate")
    sites = np.random.default_rng(0).choice(20, 200_000, p=np.arange(1, 21) / 210)
    jobs = _command("--help"), evaluate, _command("evaluate", "--by", "site")
    names = "--help", "evaluate, 200,000 x 10, .npz", "The same in 20 groups"
    path = bench.write(200_000, 10, site=sites)
    found = dict(zip(names, bench.measure(path, *jobs), strict=True))
    for rows, suffix in itertools.product((10_000, 10_000_000), ("npz", "csv")):
        path = bench.write(rows, 10, suffix)
        (found[f"evaluate, {rows:,} x 10, .{suffix}"],) = bench.measure(path, evaluate)
    (alone,) = bench.measure(path, Job("pyarrow", ["-c", _READ_CSV], times_itself=True))
    found["pyarrow alone, reading that .csv"] = alone
    target = 2 * alone[0] + found["evaluate, 10,000,000 x 10, .npz"][0]
    found["Target for it: twice pyarrow, plus the .npz"] = target, 2
    body = [[name, f"{seconds:.2f}", f"{peak:.2f}"] for name, (seconds, peak) in found.items()]
    return Table("The command line", ("tsmix", "Time, s", "Peak memory, GB"), body)
