"""The logit gap on spheres around training points, from the weights that a study saved."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments._gap.report import gap_outputs
from experiments._study import admission, folder, own_code
from experiments._study.image_study import image_problem
from experiments._study.methods import is_reference
from experiments._study.protocols import Row
from experiments._study.recipes import build_model
from tsmix import data, training
from tsmix._src.console.command import note
from tsmix._src.console.progress import Meter, meter
from tsmix._src.console.tables import print_report

_BATCH = 500


@dataclasses.dataclass(frozen=True)
class GapSettings:
    method: str
    noise: float
    seed: int
    points: int
    samples: int
    radii: list[float]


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
    out: Path, studies: Sequence[Path], data_dir: Path | None, settings: GapSettings
) -> None:
    saved = [_saved_model(study, settings) for study in studies]
    sources: list[dict[str, Any]] = [
        config | {"seeds": 1, "methods": [settings.method]} for config, _ in saved
    ]
    config = {"experiment": "logit_gap", **vars(settings), "studies": sources}
    folder.require_same(out, folder.saved_config(out) or config, config)
    with folder.writable(out):
        note(
            f"{settings.points} training points of each of {len(saved)} models; "
            f"{settings.samples} samples on each of {len(settings.radii) - 1} spheres."
        )
        with meter(sum(min(settings.points, c["train_size"]) for c in sources)) as progress:
            curves = [_curve(*model, data_dir, settings, progress) for model in saved]
        rows = [row for curve in curves for row in curve]
        folder.write_results(out, config, rows)
        outputs = gap_outputs({"config": config, "rows": rows})
        outputs.write(out)
    print_report(outputs.report)
    note(f"\nResults, the table and the figure are in {out}")


def _saved_model(study: Path, settings: GapSettings) -> tuple[dict[str, Any], Path]:
    config = folder.read_results(study)["config"] if (study / "results.json").exists() else {}
    if config.get("experiment") != "benchmarks":
        raise ValueError(f"{study} is not an output folder of python -m experiments.benchmarks")
    run = folder.run_path(study, f"noise{settings.noise}", settings.method, settings.seed)
    if folder.read_run(run) is None:
        finished = sorted(path.parent.name for path in study.glob("runs/*/run.json"))
        raise ValueError(f"{study} has no finished run {run.name}; it has {finished}")
    return config, run / "weights"


def _curve(
    config: dict[str, Any],
    weights: Path,
    data_dir: Path | None,
    settings: GapSettings,
    progress: Meter,
) -> list[Row]:
    try:
        dataset = data.load_images(
            config["tfds"], data_dir=data_dir, image_size=config["image_size"]
        )
    except ValueError as error:
        raise ValueError(f"give the --data-dir that the study used: {error}") from None
    sizes = config["train_size"], config["calibration_size"]
    problem = image_problem(dataset, *sizes, False, settings.noise, settings.seed)
    if is_reference(name := config["model"]):
        now = own_code.model_fingerprint(name, [admission.batch_of(problem, config["batch_size"])])
        admission.require_same_code(weights.parents[2], {name: now})
    model = build_model(config["model"], problem.num_classes, config.get("precision", "float32"))
    variables = jax.device_put(training.load_variables(weights))

    def predict(inputs: np.ndarray) -> np.ndarray:
        return training.predict(model, variables, inputs, batch_size=_BATCH)

    images, labels = problem.train  # in a random order already
    random, gaps = np.random.default_rng(settings.seed), []
    for row in range(min(settings.points, len(labels))):
        gaps.append(
            mean_gaps(predict, images[row], labels[row], settings.radii, settings.samples, random)
        )
        progress.advance(f"{config['dataset']}: point {row + 1}")
    keys = {key: config[key] for key in ("dataset", "official", "model")}
    keys |= {"noise": settings.noise, "method": settings.method, "seed": settings.seed}
    return [
        keys
        | {
            "radius": radius,
            "points": len(gaps),
            "gap": float(at.mean()),
            "gap_std": float(at.std()),
        }
        for radius, at in zip(settings.radii, np.transpose(gaps), strict=True)
    ]
