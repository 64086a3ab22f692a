"""The tables that the manual's pages hold, by the name of their place."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from docs._manual.claims import GAUSSIAN_CLAIMS, IMAGE_CLAIMS, claims_table, tally
from docs._manual.scores import (
    DATASETS,
    FITTED_RUN,
    LONG_RUN,
    MUS,
    NOISE,
    PAPER_DATASETS,
    Estimate,
    Measured,
    Results,
    Setting,
    image_settings,
    model_label,
    published_score,
    setting_label,
    sources,
)
from experiments._calibrators_report import (
    Cells,
    detail_table,
    peers_table,
    sets_table,
    summary_table,
)
from experiments._study.published import by_test_labels_table, caption
from experiments._study.retrain_or_recalibrate import answer, choices_of, choices_table
from experiments._study.summary import Line, conditions, lines, method_label
from experiments._theory_report import curve, known_answer
from tsmix._src.console.tables import Report, Table

TABLE_2_MODELS = ("erm+ts", "mixup", "2-mixup", "4-mixup")


def tables(results: Results) -> dict[str, Report]:
    reduced = caption(results["gaussian"]["config"])
    return {
        "tally": [tally(results)],
        "mlp": [_mlp(results)],
        "cutmix": [_cutmix(results), caption(results["cifar10-cutmix"]["config"])],
        "features": [_features(results), caption(results["cifar10-features"]["config"])],
        "fitted-run": [_fitted_run(results), caption(results[FITTED_RUN]["config"])],
        "overlap": _overlap(results["overlap"]),
        "overlap-crowded": _overlap(results["overlap-crowded"]),
        "overlap-methods": [_overlap_methods(results)],
        "overlap-features": [_overlap_features(results)],
        "runs": [_runs(results)],
        "gaussian-claims": [claims_table("The Gaussians (Section 5.1)", GAUSSIAN_CLAIMS, results)],
        "image-claims": [claims_table("Label noise (Section 5.2)", IMAGE_CLAIMS, results)],
        "table-2": [_table_2(results), reduced],
        "training-fit": [_training_fit(results)],
        "longer-training": [_longer_training(results)],
        "differences": [_differences(results)],
        "converged": [_converged(results)],
        "calibration-labels": [_calibration_labels(results)],
        "calibrators": [summary_table(Cells(results["calibrators"]))],
        "peers": [peers_table(Cells(results["calibrators"]))],
        "two-classes": [peers_table(Cells(results["calibrators-two-classes"]))],
        "sets": [sets_table(_sets(results))],
        "own-models": [detail_table(Cells(results["calibrators-own-models"]))],
        "known-answer": [_known_answer(results)],
    }


def _sets(results: Results) -> list:
    """The real files with 100 classes, and our own models."""
    real = [row for row in results["calibrators"]["sets"] if "cifar100" in row["file"]]
    return real + results["calibrators-own-models"]["sets"]


def _mlp(results: Results) -> Table:
    places: dict[str, tuple[str, Setting]] = {
        "Gaussians, μ = 0.25": ("gaussian-mlp", 0.25),
        "Gaussians, μ = 0.1": ("gaussian-mlp", 0.1),
        "CIFAR-10": ("cifar10-mlp", ("cifar10-mlp", 0.0)),
    }
    body = []
    for title, (name, setting) in places.items():
        erm, mixup = (
            Measured(results, "standard", name)(setting, x, "nll") for x in ("erm+ts", "mixup+ts")
        )
        wins = np.sum(mixup.values < erm.values)
        body.append([title, erm.text(), mixup.text(), f"{wins} of {len(erm.values)}"])
    header = "", "ERM + TS", "Mixup + TS", "Seeds in which Mixup's is lower"
    return Table("Test NLL of an MLP, under the standard protocol", header, body)


def _features(results: Results) -> Table:
    found = lines(results["cifar10-features"]["rows"], "standard")
    body = [
        [method_label(x.method, x.calibrator), *map(x.cell, ("accuracy", "nll", "brier"))]
        for x in found
        if x.method == "erm"
    ]
    return Table("ResNeXt-14 on CIFAR-10", ["", "Accuracy", "NLL", "Brier"], body)


def _cutmix(results: Results) -> Table:
    name = "cifar10-cutmix"
    score = Measured(results, "standard", name)
    plain, scaled = ("train_accuracy", "accuracy", "nll", "ece"), ("temperature", "nll", "ece")
    body = [
        [
            method_label(method),
            *(score((name, 0.25), method, key).text() for key in plain),
            *(score((name, 0.25), f"{method}+ts", key).text() for key in scaled),
        ]
        for method in results[name]["config"]["methods"]
    ]
    header = "", "Training accuracy", "Accuracy", "NLL", "ECE", "With TS: T", "NLL", "ECE"
    return Table("CIFAR-10 at 25% label noise, on clean test labels", header, body)


def _fitted_run(results: Results) -> Table:
    table = by_test_labels_table(results[FITTED_RUN]["rows"])
    body = [[name.partition(", ")[2], *cells] for name, *cells in table.rows]
    title = "ResNeXt-50 on SVHN at 25% noise, on clean and on noisy test labels"
    return Table(title, ["", *table.header[1:]], body)


def _overlap(study: Mapping[str, Any]) -> Report:
    choices = choices_of(study["config"], study["rows"])
    return [choices_table(choices), *answer(choices)]


def _overlap_methods(results: Results) -> Table:
    columns = {
        f"k = {x.keys['k']}{title}": lines(x.select(results[name]["rows"]), "standard")
        for name, title in (("overlap", ""), ("overlap-crowded", ", crowded"))
        for x in conditions(results[name]["config"])
        if x.keys["overlap"] == 0.62
    }
    shown = [[x for x in own if x.scaled or x.method == "bayes"] for own in columns.values()]
    body = [
        [method_label(row[0].method), *(line.cell("nll") for line in row)]
        for row in zip(*shown, strict=True)
    ]
    return Table("Test NLL at overlap 0.62, with a temperature", ["", *columns], body)


def _overlap_features(results: Results) -> Table:
    body = []
    for name, title in ("overlap", ""), ("overlap-crowded", ", crowded"):
        for label, choice in choices_of(results[name]["config"], results[name]["rows"]).items():
            options = ("erm", "auto"), ("erm", "auto-features"), ("bayes", "none")
            plain, richer, best = (choice.nll[option].mean() for option in options)
            closed = (plain - richer) / (plain - best)
            body.append([label + title, f"{plain:.3f}", f"{richer:.3f}", f"{closed:.0%}"])
    header = "", "auto", "With features", "Of the gap to Bayes"
    return Table("Mean test NLL of ERM", header, body)


def _runs(results: Results) -> Table:
    body = []
    titles = {"gaussian": "Gaussians", LONG_RUN: "Gaussians, long", "gaussian-mlp": "Gaussians"}
    for name, title in (
        titles | DATASETS | {FITTED_RUN: "SVHN", "cifar10-mlp": "CIFAR-10"}
    ).items():
        config, rows = results[name]["config"], results[name]["rows"]
        erm = [row for row in rows if row["method"] == "erm"]
        fewest, most = (pick(row["epochs"] for row in erm) for pick in (min, max))
        epochs = str(config["epochs"])
        if config["until_fit"]:
            epochs = f"{most}, until ERM fits"
        elif most > config["epochs"]:
            epochs += f"; ERM {fewest} to {most}"
        sizes = f"{config['train_size']:,}", str(config["batch_size"]), epochs, str(config["seeds"])
        fit = min(row["train_accuracy"] for row in erm)
        body.append([title, config["model"], *sizes, f"{fit:.3f}"])
    header = (
        "",
        "Model",
        "Training rows",
        "Batch",
        "Epochs",
        "Seeds",
        "ERM's worst training accuracy",
    )
    return Table("Our runs; the paper has ResNeXt-50, batch 500, 200 epochs, 5 seeds", header, body)


def _table_2(results: Results) -> Table:
    columns = list(itertools.product(("nll", "ece", "ace"), sources(results).values()))
    body = [
        [
            f"{setting_label(mu)}, {model_label(model)}",
            *(score(mu, model, metric).text() for metric, score in columns),
        ]
        for mu, model in itertools.product(MUS, TABLE_2_MODELS)
    ]
    names = [x for m in ("NLL", "ECE", "ACE") for x in (f"{m}: published", "paper", "standard")]
    return Table("Table 2: as published, and ours under each protocol", ["", *names], body)


def _training_fit(results: Results) -> Table:
    score = Measured(results, "standard")
    methods = [model.removesuffix("+ts") for model in TABLE_2_MODELS]
    body = [
        [setting_label(mu), *(score(mu, method, "train_accuracy").text() for method in methods)]
        for mu in MUS
    ]
    epochs = results["gaussian"]["config"]["epochs"]
    title = f"Accuracy on the training points, after {epochs} epochs"
    return Table(title, ["", *map(model_label, methods)], body)


def _longer_training(results: Results) -> Table:
    body = []
    for model in ("erm+ts", "4-mixup"):
        for name in ("gaussian", LONG_RUN):
            paper, standard = (
                Measured(results, protocol, name).rows(0.01, model)[0]
                for protocol in ("paper", "standard")
            )
            scores = [row[key] for key in ("nll", "ece") for row in (paper, standard)]
            cells = [f"{x:.3f}" for x in (standard["train_accuracy"], *scores)]
            body.append([f"{model_label(model)}, {paper['epochs']} epochs", *cells])
        nll, ece = (published_score(0.01, model, key).text() for key in ("nll", "ece"))
        body.append([f"{model_label(model)}, published", "", nll, "", ece, ""])
    header = "", "Training accuracy", "NLL: paper", "standard", "ECE: paper", "standard"
    return Table("μ = 0.01, seed 0", header, body)


def _differences(results: Results) -> Table:
    paper, standard = Measured(results, "paper"), Measured(results, "standard")
    places: dict[str, Sequence[Setting]] = {setting_label(mu): [mu] for mu in MUS}
    places["Images"] = image_settings(PAPER_DATASETS)

    def mean(score: Measured, model: str, metric: str) -> list[str]:
        return [
            f"{Estimate.average(score(x, model, metric) for x in settings).mean:.3f}"
            for settings in places.values()
        ]

    def temperature(score: Measured) -> list[str]:
        rows = ([r for x in xs for r in score.rows(x, "erm+ts")] for xs in places.values())
        return [Line("erm", "temperature", own, len(own)).temperature() for own in rows]

    changes = {
        "Temperature: ERM's median T": (temperature(paper), temperature(standard)),
        "Temperature: ERM + TS's NLL": [mean(x, "erm+ts", "nll") for x in (paper, standard)],
        "Batch norm: unscaled ERM's NLL": [mean(x, "erm", "nll") for x in (paper, standard)],
        "Batch norm: unscaled Mixup's NLL": [mean(x, "mixup", "nll") for x in (paper, standard)],
        "Kind of ECE: unscaled Mixup's": [mean(x, "mixup", "ece") for x in (paper, standard)],
        "Kind of ACE: ERM + TS's, on the same predictions": [
            mean(paper, "erm+ts", metric) for metric in ("average_ce", "adaptive_ce")
        ],
    }
    body = [[name, *map("{} → {}".format, *sides)] for name, sides in changes.items()]
    return Table("From the code to the text; means over seeds and settings", ["", *places], body)


def _converged(results: Results) -> Table:
    score = Measured(results, "standard")
    models = ("erm+ts", "mixup", "mixup+ts")
    columns = [
        *itertools.product(("nll", "ece"), models),
        *itertools.product(["accuracy"], ("erm", "mixup")),
    ]
    body = [
        [setting_label(x), *(score(x, model, metric).text() for metric, model in columns)]
        for x in (*MUS, *image_settings(DATASETS))
    ]
    header = ["", "NLL: ERM + TS", "Mixup", "Mixup + TS", "ECE: ERM + TS", "Mixup", "Mixup + TS"]
    return Table("Under the standard protocol", [*header, "Accuracy: ERM", "Mixup"], body)


def with_labels(score: Measured, labels: str, setting: Setting, model: str, key: str) -> Estimate:
    """A score whose temperature was fitted to the noisy or to the clean calibration labels."""
    fits = [row["by_calibration_labels"][labels] for row in score.rows(setting, model)]
    return Estimate(np.array([fit[key] for fit in fits]))


def _calibration_labels(results: Results) -> Table:
    score = Measured(results, "standard")

    def cell(setting: Setting, model: str, metric: str) -> str:
        means = (with_labels(score, x, setting, model, metric).mean for x in ("noisy", "clean"))
        return "{:.3f} → {:.3f}".format(*means)

    columns = list(itertools.product(("nll", "ece"), ("erm+ts", "mixup+ts")))
    body = [
        [setting_label(x), *(cell(x, model, metric) for metric, model in columns)]
        for x in itertools.product(DATASETS, NOISE[1:])
    ]
    header = "", "NLL: ERM + TS", "Mixup + TS", "ECE: ERM + TS", "Mixup + TS"
    return Table("From noisy to clean calibration labels; means over seeds", header, body)


def _known_answer(results: Results) -> Table:
    erm, mended, mixup = (
        curve(results["theory"]["rows"], dim=1, alpha=0.25, method=method)
        for method in ("erm_oracle", "erm_overlap", "mixup_optimum")
    )
    formula = dataclasses.replace(erm, mean=known_answer(erm.x, 0.25), std=0 * erm.std)
    shown = np.flatnonzero(np.isin(erm.x, (4, 32, 1024))).tolist()
    curves = {
        "ERM interpolator, oracle T": erm,
        "Its formula": formula,
        "With an overlap map": mended,
        "Mixup optimum": mixup,
    }
    body = [[name, *map(found.cell, shown)] for name, found in curves.items()]
    return Table(
        "Expected KL on the line, α = 0.25", ["", *(f"k = {k}" for k in erm.x[shown])], body
    )
