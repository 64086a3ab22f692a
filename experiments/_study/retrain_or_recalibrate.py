"""The overlap study's report: the rule, its answer from the test NLLs alone, and the figure."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments._study.outputs import GREY, add_legend_beside, method_colours, new_figure
from experiments._study.protocols import INTERPOLATES, Row
from experiments._study.settings import DEFAULTS, Config
from experiments._study.summary import REFERENCES, conditions, counted, lines, method_label, select
from tsmix._src.console.tables import Part, Report, Table

MIN_GAIN = 0.01  # nats
RULE = (
    f"One option beats another if its test NLL is lower for every seed, and by {MIN_GAIN} nats on "
    "average. Recalibrating is ERM under its best calibrator other than a temperature (TS), and "
    "retraining the best other method with TS. The best is picked by test NLL, which flatters the "
    "side with more candidates a little."
)
Option = tuple[str, str]  # a method and a calibrator
BASELINE = ("erm", "temperature")
BAYES = ("bayes", "none")
_ADVICE = {
    "retrain": "Retrain",
    "recalibrate": "Recalibrate",
    "either": "Do either",
    "neither": "Keep the temperature",
}
_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.")


@dataclasses.dataclass(frozen=True)
class Choice:
    """One setting's options, over the seeds that all of them have finished."""

    nll: Mapping[Option, np.ndarray]
    recalibrated: Option
    retrained: Option
    both: Option

    def gain(self, option: Option, over: Option = BASELINE) -> float:
        return float(np.mean(self.nll[over] - self.nll[option]))

    def beats(self, option: Option, rival: Option = BASELINE) -> bool:
        always = np.all(self.nll[option] < self.nll[rival])
        return bool(always) and self.gain(option, rival) >= MIN_GAIN

    @property
    def verdict(self) -> str:
        if not self.beats(self.retrained):
            return "recalibrate" if self.beats(self.recalibrated) else "neither"
        if not self.beats(self.recalibrated) or self.beats(self.retrained, self.recalibrated):
            return "retrain"
        return "recalibrate" if self.beats(self.recalibrated, self.retrained) else "either"


def choice(rows: Sequence[Row]) -> Choice | None:
    """None unless ERM, another method and a second calibrator have a seed in common."""
    found = lines(rows, "standard")
    seeds = {row["seed"] for row in rows}
    for line in found:
        seeds &= {row["seed"] for row in line.rows}
    nll = {}
    for line in found:
        values = line.values("nll")[np.isin(line.values("seed"), list(seeds))]
        nll[line.method, line.calibrator] = np.where(np.isnan(values), np.inf, values)

    # By whether they change the method, and whether they change the calibrator.
    options = collections.defaultdict(list)
    for method, calibrator in nll:
        if method not in REFERENCES and calibrator != "none":
            options[method != "erm", calibrator != "temperature"].append((method, calibrator))
    groups = options[False, True], options[True, False], options[True, True]
    if not (seeds and all(groups)):
        return None
    return Choice(nll, *(min(group, key=lambda option: nll[option].mean()) for group in groups))


def choices_of(config: Config, rows: Sequence[Row]) -> dict[str, Choice]:
    found = {condition.label: choice(condition.select(rows)) for condition in conditions(config)}
    return {label: x for label, x in found.items() if x is not None}


def answer(choices: Mapping[str, Choice]) -> list[str]:
    """A paragraph for each verdict, the commonest first; then what doing both adds."""
    if not choices:
        return [
            "Retrain or recalibrate? To answer, the study needs finished runs of erm and of "
            "another method, and a calibrator beside the temperature."
        ]
    verdicts = collections.Counter(x.verdict for x in choices.values())
    paragraphs = []
    for verdict, count in verdicts.most_common():
        own = {name: x for name, x in choices.items() if x.verdict == verdict}
        winners = collections.Counter(method_label(x.retrained[0]) for x in own.values())
        best = ", ".join(f"{x} in {n}" if len(winners) > 1 else x for x, n in winners.most_common())
        where = f"{count} of the {len(choices)} settings ({'; '.join(own)})"
        if count == len(choices):
            where = f"all {count} settings" if count > 1 else "this setting"
        paragraphs.append(
            f"{_ADVICE[verdict]} in {where}. Against ERM + TS, "
            f"retraining gains {_span([x.gain(x.retrained) for x in own.values()])} nats, and "
            f"recalibrating {_span([x.gain(x.recalibrated) for x in own.values()])}."
        )
        if verdict in ("retrain", "either"):
            paragraphs[-1] += f" The best method is {best}."
    added = [x.gain(x.both, x.retrained) for x in choices.values()]
    left = [x.gain(BAYES, x.both) for x in choices.values()]
    return [
        f"Retrain or recalibrate? {paragraphs[0]}",
        *paragraphs[1:],
        f"Recalibrating the retrained model gains a further {_span(added)} nats, and leaves it "
        f"{_span(left)} above the true posterior.",
    ]


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{x:z.3f}" for x in (min(values), max(values))))


def caption(config: Config) -> str:
    epochs = f"{config['epochs']} epochs"
    if config["until_fit"]:
        epochs = f"until ERM fits, at most {epochs}"
    elif config["erm_max_epochs"] > config["epochs"]:
        epochs += f", ERM up to {config['erm_max_epochs']} until it fits"
    shown = ["batch_size", "learning_rate", "alpha", "regmixup_alpha"]
    shown += [name for name, usual in DEFAULTS.items() if config[name] != usual]
    shown = [name for name in shown if name in config and name not in ("calibrators", "until_fit")]
    rest = ", ".join(f"{name.replace('_', ' ')} {config[name]}" for name in shown)
    return (
        f"Pairs of unit Gaussians in {config['dim']} dimensions, with centres of spread "
        f"{config['spread']:g}; {config['train_size']:,} training, {config['calibration_size']:,} "
        f"calibration and {config['test_size']:,} test points. Model {config['model']}; {epochs}; "
        f"{rest}; {counted(config['seeds'], 'seed')}."
    )


def report(config: Config, rows: Sequence[Row]) -> Report:
    parts: list[Part] = [caption(config)]
    for overlap in sorted({row["overlap"] for row in rows}):
        parts.append(_nll_table(overlap, select(rows, overlap=overlap)))
    worst = min((row["train_accuracy"] for row in select(rows, method="erm")), default=1)
    if worst < INTERPOLATES:
        parts.append(
            f"Some ERM runs fit under {INTERPOLATES:.0%} of their training labels (as few as "
            f"{worst:.1%}). The theorem is about models that fit them; raise --epochs."
        )
    choices = choices_of(config, rows)
    if choices:
        parts += [choices_table(choices), RULE]
    if 0 < len(choices) < len({(row["k"], row["overlap"]) for row in rows}):
        parts.append("The other settings lack finished runs.")
    return [*parts, *answer(choices)]


def _nll_table(overlap: float, rows: Sequence[Row]) -> Table:
    classes = sorted({row["k"] for row in rows})
    cells = collections.defaultdict(str)
    for k in classes:
        for line in lines(select(rows, k=k), "standard"):
            cells[line.method, line.calibrator, k] = line.cell("nll") + line.shortfall
    options = [(x.method, x.calibrator) for x in lines(rows, "standard") if x.method != "uniform"]
    body = [[method_label(*option), *(cells[*option, k] for k in classes)] for option in options]
    title = f"Test NLL at overlap {overlap:g}; mean ± standard deviation over seeds"
    return Table(title, ["Method", *(f"k = {k}" for k in classes)], body)


def choices_table(choices: Mapping[str, Choice]) -> Table:
    body = []
    for label, x in choices.items():
        options = BAYES, BASELINE, x.recalibrated, x.retrained, x.both
        *means, both = (f"{x.nll[option].mean():.3f}" for option in options)
        body.append([label, *means, method_label(x.retrained[0]), both, x.verdict])
    header = "", "Bayes", "ERM + TS", "Recalibrated", "Retrained", "by", "Both", "Answer"
    return Table("Retrain or recalibrate? Mean test NLL", header, body)


def draw(config: Config, rows: Sequence[Row]) -> Figure:
    overlaps = sorted({row["overlap"] for row in rows})
    text = f"{caption(config)} Bars span the seeds."
    figure = new_figure(2.2 + 3.9 * len(overlaps), 4.6, caption=text)
    panels = figure.subplots(1, len(overlaps), sharey=True, squeeze=False)[0]
    trained = [row for row in rows if row["method"] not in REFERENCES and row["scaled"]]
    colours = method_colours([line.method for line in lines(trained, "standard")])
    calibrators = dict.fromkeys(line.calibrator for line in lines(trained, "standard"))
    dashes = {name: _DASHES[min(i, len(_DASHES) - 1)] for i, name in enumerate(calibrators)}
    for ax, overlap in zip(panels, overlaps, strict=True):
        for line in lines(select(trained, overlap=overlap), "standard"):
            classes = sorted({row["k"] for row in line.rows})
            kl = [line.values("kl")[line.values("k") == k] for k in classes]
            colour = colours[line.method]
            style = f"o{dashes[line.calibrator]}"
            ax.plot(classes, [x.mean() for x in kl], style, color=colour, markersize=3.5)
            ax.vlines(classes, [x.min() for x in kl], [x.max() for x in kl], color=colour, lw=0.8)
        ax.set(title=f"Overlap {overlap:g}", xscale="log", xlabel="Classes, k")
        ax.set_xticks(config["classes"], list(map(str, config["classes"])))
        ax.minorticks_off()
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("NLL above the true posterior's (KL), nats")
    handles = {method_label(x): Line2D([], [], color=colours[x]) for x in colours}
    handles |= {f"with {x}": Line2D([], [], color=GREY, linestyle=dashes[x]) for x in dashes}
    add_legend_beside(panels[-1], handles)
    return figure
