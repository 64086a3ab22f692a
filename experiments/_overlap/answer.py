"""Retrain or recalibrate? The rule, and its answer in words, from the test NLLs alone."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from experiments._study.protocols import Row
from experiments._study.summary import REFERENCES, lines, method_label

MIN_GAIN = 0.01  # nats
RULE = (
    f"One option beats another if its test NLL is lower for every seed, and by {MIN_GAIN} nats on "
    "average. Recalibrating is ERM under its best calibrator other than a temperature (TS), and "
    "retraining the best other method with TS. The best is picked by test NLL, which flatters the "
    "side with more candidates a little."
)
Option = tuple[str, str]  # a method and a calibrator
BASELINE, BAYES = ("erm", "temperature"), ("bayes", "none")
_ADVICE = {
    "retrain": "Retrain",
    "recalibrate": "Recalibrate",
    "either": "Do either",
    "neither": "Keep the temperature",
}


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
        ways = {"retrain": self.retrained, "recalibrate": self.recalibrated}
        helpful = {name: option for name, option in ways.items() if self.beats(option)}
        unbeaten = [
            name
            for name, option in helpful.items()
            if not any(self.beats(rival, option) for rival in helpful.values())
        ]
        return {0: "neither", 2: "either"}.get(len(unbeaten)) or unbeaten[0]


def choice(rows: Sequence[Row]) -> Choice | None:
    """None unless ERM, another method and a second calibrator have a seed in common."""
    found = {(x.method, x.calibrator): x.rows for x in lines(rows, "standard")} if rows else {}
    seeds = set.intersection(*({row["seed"] for row in own} for own in found.values() or [[]]))
    nll = {
        option: np.array([_nll(row) for row in own if row["seed"] in seeds])
        for option, own in found.items()
    }
    scaled = [x for x in nll if x[0] not in REFERENCES and x[1] != "none"]
    groups = [
        [x for x in scaled if (x[0] != "erm", x[1] != "temperature") == kind]
        for kind in ((False, True), (True, False), (True, True))
    ]
    if not (seeds and all(groups)):
        return None
    return Choice(nll, *(min(group, key=lambda x: nll[x].mean()) for group in groups))


def _nll(row: Row) -> float:
    return np.inf if row["nll"] is None else row["nll"]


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
        best = ", ".join(x + f" in {n}" * (len(winners) > 1) for x, n in winners.most_common())
        where = f"{count} of the {len(choices)} settings ({'; '.join(own)})"
        if count == len(choices):
            where = f"all {count} settings" if count > 1 else "this setting"
        paragraphs.append(
            f"{_ADVICE[verdict]} in {where}. Against ERM + TS, "
            f"retraining gains {_span([x.gain(x.retrained) for x in own.values()])} nats, and "
            f"recalibrating {_span([x.gain(x.recalibrated) for x in own.values()])}."
            + f" The best method is {best}."
            * (verdict in ("retrain", "either"))
        )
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
