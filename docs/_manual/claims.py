"""The paper's empirical claims, each as inequalities, and the rule that judges them."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from docs._manual.scores import (
    MUS,
    PAPER_DATASETS,
    Estimate,
    NotPublishedError,
    Results,
    Scores,
    Setting,
    image_settings,
    sources,
)
from tsmix._src.console.tables import Table

# Pairs in which the first should be the smaller.
Pairs = Sequence[tuple[Estimate, Estimate]]

_AGREEING = 2 / 3
_NARROW = 0.9
_CLASSES = {"cifar10": 10, "cifar100": 100, "svhn": 10}
_IMAGES = image_settings(PAPER_DATASETS)


@dataclasses.dataclass(frozen=True)
class Claim:
    text: str
    pairs: Callable[[Scores], Pairs]
    own_threshold: bool = False  # the paper says "roughly" or "little"


def holds(pairs: Pairs) -> bool:
    smaller, larger = _averages(pairs)
    return smaller.mean < larger.mean and _agreeing(pairs).mean() >= _AGREEING


def verdict(claim: Claim, paper: Scores, standard: Scores) -> str:
    pairs = claim.pairs(paper), claim.pairs(standard)
    means = [_averages(own) for own in pairs if holds(own)]
    narrow = claim.own_threshold and any(x.mean > _NARROW * limit.mean for x, limit in means)
    words = {
        (True, True): "holds",
        (True, False): "holds only under the paper's protocol",
        (False, True): "holds only under the standard protocol",
        (False, False): "does not hold",
    }[holds(pairs[0]), holds(pairs[1])]
    return f"{words}, but within a tenth of our threshold" if narrow else words


def tally(results: Results) -> str:
    claims = GAUSSIAN_CLAIMS + IMAGE_CLAIMS
    paper, standard = (
        sum(holds(claim.pairs(sources(results)[name])) for claim in claims)
        for name in ("paper", "standard")
    )
    return (
        f"Of the {len(claims)} empirical claims that we tested, {paper} hold when the models are "
        f"scored as the authors' code scores them, and {standard} with a converged temperature."
    )


def claims_table(title: str, claims: Sequence[Claim], results: Results) -> Table:
    by_source = sources(results)
    body = [
        [
            claim.text,
            *(_cell(claim, scores) for scores in by_source.values()),
            verdict(claim, by_source["paper"], by_source["standard"]),
        ]
        for claim in claims
    ]
    header = "Claim", "Published", "Ours, paper protocol", "Ours, standard", "Verdict"
    return Table(title, header, body)


def _cell(claim: Claim, scores: Scores) -> str:
    try:
        pairs = claim.pairs(scores)
    except NotPublishedError:
        return "no figure"
    (left, right), agreeing = _averages(pairs), _agreeing(pairs)
    digits = 2 if min(abs(left.mean), abs(right.mean)) > 1 else 3
    count = f" ({agreeing.sum()}/{len(agreeing)})" if len(agreeing) > 1 else ""
    return f"{left.text(digits)} vs {right.text(digits)}{count}"


def _averages(pairs: Pairs) -> tuple[Estimate, Estimate]:
    left, right = zip(*pairs, strict=True)
    return Estimate.average(left), Estimate.average(right)


def _agreeing(pairs: Pairs) -> np.ndarray:
    return np.concatenate([left.values < right.values for left, right in pairs])


def _lower(
    model: str, rival: str, metric: str, settings: Sequence[Setting]
) -> Callable[[Scores], Pairs]:
    return lambda score: [(score(x, model, metric), score(x, rival, metric)) for x in settings]


def _rises_less(steps: Sequence[tuple[Setting, Setting]]) -> Callable[[Scores], Pairs]:
    def pairs(score: Scores) -> Pairs:
        mixup, erm = (
            [score(end, model, "nll") - score(start, model, "nll") for start, end in steps]
            for model in ("mixup", "erm+ts")
        )
        return list(zip(mixup, erm, strict=True))

    return pairs


def _barely_scaled(method: str, metric: str, limit: float) -> Callable[[Scores], Pairs]:
    def change(score: Scores, setting: Setting) -> Estimate:
        before = score(setting, method, metric)
        return abs(score(setting, f"{method}+ts", metric) - before) / before

    return lambda score: [(change(score, x), Estimate.exactly(limit)) for x in _IMAGES]


def _same_accuracy(score: Scores) -> Pairs:
    gap = score(0.01, "erm+ts", "accuracy") - score(0.01, "4-mixup", "accuracy")
    return [(abs(gap), Estimate.exactly(0.05))]


def _steady_ace(score: Scores) -> Pairs:
    def move(metric: str) -> Estimate:
        return abs(score(0.01, "erm+ts", metric) - score(0.25, "erm+ts", metric))

    return [(move("ace"), move("ece") / Estimate.exactly(2))]


def _logits_part(score: Scores) -> Pairs:
    return [
        (
            Estimate.exactly(math.log(_CLASSES[name])),
            score((name, 0.0), "erm", "train_max_logit")
            - score((name, 0.0), "erm", "train_second_logit"),
        )
        for name in PAPER_DATASETS
    ]


GAUSSIAN_CLAIMS = (
    Claim(
        "From μ = 0.25 to 0.01, Mixup's NLL rises less than ERM + TS's",
        _rises_less([(0.25, 0.01)]),
    ),
    *(
        Claim(
            f"At μ = {mu}, Mixup's NLL is below ERM + TS's", _lower("mixup", "erm+ts", "nll", [mu])
        )
        for mu in MUS
    ),
    Claim(
        "At μ = 0.05 and 0.01, 4-Mixup's NLL is below ERM + TS's",
        _lower("4-mixup", "erm+ts", "nll", MUS[1:]),
    ),
    Claim("There, 4-Mixup's NLL is below Mixup's", _lower("4-mixup", "mixup", "nll", MUS[1:])),
    Claim("There, Mixup's ECE is below ERM + TS's", _lower("mixup", "erm+ts", "ece", MUS[1:])),
    Claim(
        "From μ = 0.25 to 0.01, ERM + TS's ACE moves less than half its ECE's move",
        _steady_ace,
        own_threshold=True,
    ),
    Claim(
        "At μ = 0.01, ERM's and 4-Mixup's accuracies are within 0.05",
        _same_accuracy,
        own_threshold=True,
    ),
)

IMAGE_CLAIMS = (
    Claim(
        "ln k is below the gap between ERM's two largest training logits (Table 1)", _logits_part
    ),
    Claim("Mixup's NLL is below ERM + TS's (Table 3)", _lower("mixup", "erm+ts", "nll", _IMAGES)),
    Claim(
        "From 0 to 50% noise, Mixup's NLL rises less than ERM + TS's",
        _rises_less([((name, 0.0), (name, 0.5)) for name in PAPER_DATASETS]),
    ),
    Claim("Mixup's ECE is below ERM + TS's (Table 4)", _lower("mixup", "erm+ts", "ece", _IMAGES)),
    Claim("Mixup's ACE is below ERM + TS's (Table 5)", _lower("mixup", "erm+ts", "ace", _IMAGES)),
    Claim(
        "TS changes Mixup's NLL by a share below 0.05 (Table 6)",
        _barely_scaled("mixup", "nll", 0.05),
        own_threshold=True,
    ),
    Claim(
        "TS changes ERM's ECE by a share below 0.1 (Table 7)",
        _barely_scaled("erm", "ece", 0.1),
        own_threshold=True,
    ),
    Claim(
        "On SVHN, Mixup's accuracy is below ERM's",
        _lower("mixup", "erm", "accuracy", image_settings(["svhn"])),
    ),
)
