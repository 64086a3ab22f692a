"""The paper's tables, beside ours."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from experiments._study import published
from experiments._study.conditions import noise_title, percent
from experiments._study.options import reductions
from experiments._study.protocols import ACE, EXPLANATION, INTERPOLATES, Row
from experiments._study.summary import REFERENCES, Line, lines, reduction_note, spread
from tsmix._src.console.tables import Report, Table


def gaussian_report(config: Mapping[str, Any], rows: Sequence[Row]) -> Report:
    report: list[Table | str] = []
    for mu in dict.fromkeys(row["mu"] for row in rows):
        chosen = [row for row in rows if row["mu"] == mu]
        report.append(_paper_table(f"μ = {mu}", chosen, published.GAUSSIAN.get(mu, {})))
        report.append(_standard_table(f"μ = {mu}", chosen))
    legend = "KL is to the true posterior, and the oracle T minimises it."
    return [*report, EXPLANATION, f"{_legend(config)} {legend} {gaussian_caption(config)}"]


def gaussian_caption(config: Mapping[str, Any]) -> str:
    return reduction_note(reductions(config))


def image_report(config: Mapping[str, Any], rows: Sequence[Row]) -> Report:
    report: list[Table | str] = [image_caption(config)]
    levels = dict.fromkeys(row["noise"] for row in rows)
    by_noise = {noise: [row for row in rows if row["noise"] == noise] for noise in levels}
    for noise, chosen in by_noise.items():
        title = noise_title(config, noise)
        comparable = noise == 0 or "test_labels" not in config  # the paper's are clean
        figures = published.IMAGES.get((config["dataset"], noise), {}) if comparable else {}
        report += [_paper_table(title, chosen, figures), _standard_table(title, chosen)]
    report.append(_calibration_labels_table(by_noise))
    if (both := by_test_labels_table(by_noise)).rows:
        report.append(both)
    report.append(_training_table(config["dataset"], by_noise))
    erm = [row for row in rows if row["method"] == "erm" and row["train_accuracy"] < INTERPOLATES]
    if erm:
        unfitted = ", ".join(map(percent, sorted({row["noise"] for row in erm})))
        report.append(
            f"At noise {unfitted}, ERM fits under {percent(INTERPOLATES)} of its training labels. "
            "The paper's claim is about models that fit them; raise --epochs."
        )
    return [*report, EXPLANATION, f"{_legend(config)} Published figures are for the official sets."]


def image_caption(config: Mapping[str, Any]) -> str:
    reduced = reductions(config)
    used = config["train_size"] + config["calibration_size"]
    if used < config["available_size"]:
        reduced.append(f"{used:,} of {config['available_size']:,} training images")
    labels = "clean" if config["clean_calibration"] else "noisy"
    return (
        f"Data: {config['data']}; {config['train_size']:,} training, "
        f"{config['calibration_size']:,} calibration ({labels} labels) and "
        f"{config['test_size']:,} test images{' (noisy labels)' * ('test_labels' in config)}. "
        f"{reduction_note(reduced)}"
    )


def _legend(config: Mapping[str, Any]) -> str:
    legend = "TS is temperature scaling; T = ∞ is the uniform prediction."
    if config["seeds"] > 1:
        legend += " Cells are the mean ± standard deviation over seeds; T is the median."
    return legend


def _paper_table(title: str, rows: Sequence[Row], figures: published.Published) -> Table:
    def cells(line: Line) -> list[str]:
        theirs = figures.get((line.method, line.scaled))
        cells = [line.label, line.temperature()]
        for index, key in enumerate(("nll", "ece", ACE["paper"])):
            cells.append(line.cell(key))
            if figures:
                cells.append(spread(*theirs[index]) if theirs else "")
        return cells

    header = ["Method", "T"]
    for name in ("NLL", "ECE", "ACE"):
        header += [name, "published"] if figures else [name]
    return Table(f"{title}, paper protocol", header, [cells(x) for x in lines(rows, "paper")])


def _standard_table(title: str, rows: Sequence[Row]) -> Table:
    posterior_known = rows[0]["kl"] is not None

    def cells(line: Line) -> list[str]:
        scores = map(line.cell, ("accuracy", "nll", "ece", ACE["standard"]))
        oracle = [line.cell("kl"), line.temperature("oracle_") if line.scaled else ""]
        return [line.label, line.temperature(), *scores, *oracle * posterior_known]

    header = ["Method", "T", "Accuracy", "NLL", "ECE", "ACE", *["KL", "Oracle T"] * posterior_known]
    return Table(f"{title}, standard protocol", header, [cells(x) for x in lines(rows, "standard")])


def _calibration_labels_table(by_noise: Mapping[float, Sequence[Row]]) -> Table:
    body = []
    for noise, rows in by_noise.items():
        for line in filter(lambda line: line.scaled, lines(rows, "standard")):
            cells = [f"{percent(noise)}, {line.label}"]
            for labels in ("noisy", "clean"):
                fits = [row["by_calibration_labels"][labels] for row in line.rows]
                variant = dataclasses.replace(line, rows=fits)
                cells += [variant.temperature(), variant.cell("nll"), variant.cell("ece")]
            body.append(cells)
    header = ("Noise, method", "Noisy: T", "NLL", "ECE", "Clean: T", "NLL", "ECE")
    return Table(
        "T fitted to noisy or to clean calibration labels, standard protocol", header, body
    )


def by_test_labels_table(by_noise: Mapping[float, Sequence[Row]]) -> Table:
    body = []
    for noise, rows in by_noise.items():
        for line in lines([row for row in rows if noise and "by_test_labels" in row], "standard"):
            cells = [f"{percent(noise)}, {line.label}"]
            for labels in ("clean", "noisy"):
                own = [row["by_test_labels"][labels] for row in line.rows]
                cells += map(dataclasses.replace(line, rows=own).cell, ("accuracy", "nll", "ece"))
            body.append(cells)
    header = ("Noise, method", "Clean: accuracy", "NLL", "ECE", "Noisy: accuracy", "NLL", "ECE")
    return Table("On clean and on noisy test labels, standard protocol", header, body)


def _training_table(dataset: str, by_noise: Mapping[float, Sequence[Row]]) -> Table:
    keys = ("train_accuracy", "train_max_logit", "train_second_logit")
    body = [
        [f"{percent(noise)}, {line.label}", line.cell("epochs", digits=0), *map(line.cell, keys)]
        for noise, rows in by_noise.items()
        for line in lines(rows, "standard")
        if line.calibrator == "none" and line.method not in REFERENCES
    ]
    if dataset in published.TRAINING_LOGITS:
        theirs = (spread(value, None) for value in published.TRAINING_LOGITS[dataset])
        body.append(["0%, ERM, published", "200", "", *theirs])
    header = ("Noise, method", "Epochs", "Accuracy", "Largest logit", "Second largest")
    return Table("On the training images and labels (Table 1)", header, body)
