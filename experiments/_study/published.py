"""The tables of the paper's two studies, with its figures from published.toml beside ours."""

import importlib.resources
import tomllib
from collections.abc import Iterator, Sequence

from experiments._study.protocols import ACE, EXPLANATION, INTERPOLATES, Row
from experiments._study.settings import DEFAULTS, PAPER, Config
from experiments._study.summary import (
    REFERENCES,
    Line,
    conditions,
    lines,
    method_label,
    percent,
    select,
    spread,
)
from tsmix._src.console.tables import Part, Report, Table

PUBLISHED = tomllib.loads(
    importlib.resources.files("experiments._study").joinpath("published.toml").read_text("utf-8")
)
# By a method's label and then by metric: a mean and its deviation.
Figures = dict[str, dict[str, list[float]]]


def report(config: Config, rows: Sequence[Row]) -> Report:
    parts: list[Part] = []
    for condition in conditions(config):
        own = condition.select(rows)
        if own:
            parts.append(_paper_table(condition.label, own, _published(config, condition.value)))
            parts.append(_standard_table(condition.label, own))
    legend = "TS is temperature scaling; T = ∞ is the uniform prediction."
    if config["seeds"] > 1:
        legend += " Cells are the mean ± standard deviation over seeds; T is the median."
    if config["experiment"] == "gaussian":
        legend += " KL is to the true posterior, and the oracle T minimises it."
        return [*parts, EXPLANATION, f"{legend} {caption(config)}"]

    tables = _calibration_labels_table(rows), by_test_labels_table(rows), _training_table(rows)
    parts += [table for table in tables if table.rows]
    erm = select(rows, method="erm")
    unfitted = sorted({row["noise"] for row in erm if row["train_accuracy"] < INTERPOLATES})
    if unfitted:
        parts.append(
            f"At noise {', '.join(map(percent, unfitted))}, ERM fits under {percent(INTERPOLATES)} "
            "of its training labels. The paper's claim is about models that fit them; "
            "raise --epochs."
        )
    legend += " Published figures are for the official sets."
    return [caption(config), *parts, EXPLANATION, legend]


def _published(config: Config, value: float) -> Figures:
    """At a value of μ or of the label noise."""
    if config["experiment"] == "gaussian":
        return PUBLISHED["gaussian"].get(str(value), {})
    if value and config["test_labels"] == "noisy":  # the paper's are clean
        return {}
    return PUBLISHED["images"].get(config["dataset"], {}).get(str(value), {})


def caption(config: Config) -> str:
    if config["experiment"] == "gaussian":
        return _reduction_note(config)
    used = config["train_size"] + config["calibration_size"]
    available = config["available_size"]
    fewer = [f"{used:,} of {available:,} training images"] if used < available else []
    labels = "clean" if config["clean_calibration"] else "noisy"
    test_labels = " (noisy labels)" if config["test_labels"] == "noisy" else ""
    return (
        f"Data: {config['data']}; {config['train_size']:,} training, "
        f"{config['calibration_size']:,} calibration ({labels} labels) and "
        f"{config['test_size']:,} test images{test_labels}. {_reduction_note(config, *fewer)}"
    )


def _reduction_note(config: Config, *others: str) -> str:
    """How a configuration departs from the paper's training."""
    paper = PAPER | {"augment": "none"}
    paper |= {name: DEFAULTS[name] for name in ("precision", "optimizer", "schedule")}
    paper["weight_decay"] = 0
    shown = config | {"augment": " and ".join(config["augment"]) or "none"}
    if config["erm_max_epochs"] > config["epochs"]:
        shown["epochs"] = f"{config['epochs']}, ERM up to {config['erm_max_epochs']} until it fits"
    if config["until_fit"]:
        shown["epochs"] = f"until ERM fits, at most {config['epochs']}"
    reduced = [
        f"{name.replace('_', ' ')} {shown[name]} (paper: {value})"
        for name, value in paper.items()
        if shown[name] != value
    ]
    reduced += others
    return f"Reduced run: {'; '.join(reduced)}." if reduced else "The paper's full settings."


def _paper_table(title: str, rows: Sequence[Row], figures: Figures) -> Table:
    header = ["Method", "T"]
    for name in ("NLL", "ECE", "ACE"):
        header += [name, "published"] if figures else [name]
    body = []
    for line in lines(rows, "paper"):
        theirs = figures.get(method_label(line.method, line.calibrator))
        cells = [line.label, line.temperature()]
        for metric in ("nll", "ece", "ace"):
            cells.append(line.cell(ACE["paper"] if metric == "ace" else metric))
            if figures:
                cells.append(spread(theirs[metric][0], theirs[metric][1]) if theirs else "")
        body.append(cells)
    return Table(f"{title}, paper protocol", header, body)


def _standard_table(title: str, rows: Sequence[Row]) -> Table:
    header = ["Method", "T", "Accuracy", "NLL", "ECE", "ACE"]
    if rows[0]["kl"] is not None:  # the posterior is known
        header += ["KL", "Oracle T"]
    body = []
    for line in lines(rows, "standard"):
        scores = map(line.cell, ("accuracy", "nll", "ece", ACE["standard"], "kl"))
        cells = [line.label, line.temperature(), *scores, line.temperature("oracle_")]
        body.append(cells[: len(header)])
    return Table(f"{title}, standard protocol", header, body)


def _lines_by_noise(rows: Sequence[Row]) -> Iterator[tuple[list[str], Line]]:
    """Each line of the standard protocol, after the first cell of its row."""
    for noise in sorted({row["noise"] for row in rows}):
        for line in lines(select(rows, noise=noise), "standard"):
            yield [f"{percent(noise)}, {line.label}"], line


def _calibration_labels_table(rows: Sequence[Row]) -> Table:
    body = []
    for cells, line in _lines_by_noise(rows):
        if line.scaled:
            for labels in ("noisy", "clean"):
                variant = line.nested("by_calibration_labels", labels)
                cells += [variant.temperature(), variant.cell("nll"), variant.cell("ece")]
            body.append(cells)
    header = ("Noise, method", "Noisy: T", "NLL", "ECE", "Clean: T", "NLL", "ECE")
    title = "T fitted to noisy or to clean calibration labels, standard protocol"
    return Table(title, header, body)


def by_test_labels_table(rows: Sequence[Row]) -> Table:
    noisy = [row for row in rows if row["noise"] and "by_test_labels" in row]
    body = []
    for cells, line in _lines_by_noise(noisy):
        for labels in ("clean", "noisy"):
            cells += map(line.nested("by_test_labels", labels).cell, ("accuracy", "nll", "ece"))
        body.append(cells)
    header = ("Noise, method", "Clean: accuracy", "NLL", "ECE", "Noisy: accuracy", "NLL", "ECE")
    return Table("On clean and on noisy test labels, standard protocol", header, body)


def _training_table(rows: Sequence[Row]) -> Table:
    keys = ("train_accuracy", "train_max_logit", "train_second_logit")
    body = [
        [*cells, line.cell("epochs", digits=0), *map(line.cell, keys)]
        for cells, line in _lines_by_noise(rows)
        if line.calibrator == "none" and line.method not in REFERENCES
    ]
    theirs = PUBLISHED["training_logits"].get(rows[0]["dataset"])
    if theirs:
        body.append(["0%, ERM, published", "200", "", *(f"{theirs[x]:.3f}" for x in keys[1:])])
    header = ("Noise, method", "Epochs", "Accuracy", "Largest logit", "Second largest")
    return Table("On the training images and labels (Table 1)", header, body)
