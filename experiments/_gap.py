"""The logit gap on spheres around training points, from the weights that a study saved."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from experiments._study import folder, own_code, published
from experiments._study.outputs import Outputs, new_figure
from experiments._study.problems import image_problem
from experiments._study.protocols import Row
from experiments._study.recipes import build_model
from experiments._study.settings import Config
from experiments._study.summary import method_label, percent, spread
from tsmix import data, training
from tsmix._src.console.command import note
from tsmix._src.console.progress import Meter, meter
from tsmix._src.console.tables import Table

_BATCH = 500


def mean_gaps(
    predict: Callable[[np.ndarray], np.ndarray],
    centre: np.ndarray,
    label: int,
    radii: Sequence[float],
    samples: int,
    random: np.random.Generator,
) -> np.ndarray:
    """At each radius, the mean lead of the label's logit over the best other one."""
    totals = np.zeros(len(radii))
    for start in range(0, samples, _BATCH):
        directions = random.standard_normal((min(_BATCH, samples - start), centre.size), np.float32)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        for index, radius in enumerate(radii):
            logits = predict(centre + radius * directions.reshape(-1, *centre.shape))
            totals[index] += np.sum(logits[:, label] - np.delete(logits, label, axis=1).max(axis=1))
    return totals / samples


def run_gap_study(
    out: Path, studies: Sequence[Path], data_dir: Path | None, config: Config
) -> None:
    saved = [_saved_run(study, config) for study in studies]
    config = config | {"studies": [study for study, _ in saved]}
    with folder.opened(out, config):
        note(
            f"{config['points']} training points of each of {len(saved)} models; "
            f"{config['samples']} samples on each of {len(config['radii']) - 1} spheres."
        )
        with meter(sum(min(config["points"], x["train_size"]) for x, _ in saved)) as progress:
            rows = [row for run in saved for row in _curve(*run, data_dir, config, progress)]
        outputs = gap_outputs(folder.write_results(out, folder.new_results(config, rows)))
        outputs.write(out)
    outputs.show(out, "Results, the table and the figure")


def _saved_run(path: Path, config: Config) -> tuple[Config, Path]:
    """The study's configuration, cut down to the run that is measured, and that run's folder."""
    study = folder.read_results(path)["config"] if (path / "results.json").exists() else {}
    if study.get("experiment") != "benchmarks":
        raise ValueError(f"{path} is not an output folder of python -m experiments.benchmarks")
    run = folder.run_path(path, f"noise{config['noise']}", config["method"], config["seed"])
    if not folder.read_run(run):
        finished = sorted(record.parent.name for record in path.glob("runs/*/run.json"))
        raise ValueError(f"{path} has no finished run {run.name}; it has {finished}")
    return study | {"seeds": 1, "methods": [config["method"]]}, run


def _curve(
    study: Config, run: Path, data_dir: Path | None, config: Config, progress: Meter
) -> list[Row]:
    try:
        dataset = data.load_images(study["tfds"], data_dir=data_dir, image_size=study["image_size"])
    except ValueError as error:
        raise ValueError(f"give the --data-dir that the study used: {error}") from None
    problem = image_problem(dataset, study, config["noise"], config["seed"])
    code = own_code.fingerprints(study | {"methods": []}, [problem])  # only the model is run
    own_code.require_same_code(run.parents[1], code)
    model = build_model(study, problem)
    variables = jax.device_put(training.load_variables(run / "weights"))
    predict = functools.partial(training.predict, model, variables, batch_size=_BATCH)

    images, labels = problem.train  # in a random order already
    random = np.random.default_rng(config["seed"])
    radii = config["radii"]
    gaps = []
    for row in range(min(config["points"], len(labels))):
        gaps.append(mean_gaps(predict, images[row], labels[row], radii, config["samples"], random))
        progress.advance(f"{study['dataset']}: point {row + 1}")
    keys = {key: study[key] for key in ("dataset", "official", "model")}
    keys |= {key: config[key] for key in ("noise", "method", "seed")}
    return [
        keys | {"radius": radius, "points": len(gaps), "gap": at.mean(), "gap_std": at.std()}
        for radius, at in zip(radii, np.transpose(gaps), strict=True)
    ]


def gap_outputs(results: folder.Results) -> Outputs:
    config, rows = results["config"], results["rows"]
    length = len(config["radii"])
    curves = [rows[start : start + length] for start in range(0, len(rows), length)]
    title = (
        f"{method_label(config['method'])} at {percent(config['noise'])} label noise, "
        f"{rows[0]['points']} points, {config['samples']} samples each"
    )
    captions = [published.caption(study) for study in config["studies"]]
    names = [f"{study['dataset']}, {study['model']}" for study in config["studies"]]
    body = [
        [f"{at[0]['radius']:g}", *(spread(row["gap"], row["gap_std"], 2) for row in at)]
        for at in zip(*curves, strict=True)
    ]
    table = Table(f"Logit gap ± its spread over points: {title}", ["Radius", *names], body)

    def draw() -> Figure:
        figure = new_figure(7, 3.9 + 0.5 * len(captions), caption="\n".join(captions))
        ax = figure.subplots()
        for curve in curves:
            ax.plot(config["radii"], [row["gap"] for row in curve], "o-", markersize=4)
        ax.set(xlabel="Distance from the training point", ylabel="Mean logit gap", title=title)
        ax.set_ylim(bottom=min(0, ax.get_ylim()[0]))
        for text in ax.legend(ax.lines, names, frameon=False).get_texts():
            text.set_parse_math(False)
        return figure

    return Outputs([table, *captions], {"figures/logit-gap": draw})
