"""`monitor` and `adapt` on Gaussian classes, under a model that is overconfident and biased.

`python -m tests.analysis.monitor_simulation` prints the tables in docs/monitoring.md.
"""

import collections
import warnings

import numpy as np

import tsmix
from tests.support import reference

# By the number of classes: how far apart they are, for an accuracy of about 85%.
SEPARATION = {2: 1.2, 10: 2.8, 100: 3.7}


def usual_rates(classes):
    return np.array([0.9, 0.1]) if classes == 2 else np.full(classes, 1 / classes)


def draw(random, rows, rates, noise=0.0, scale=1.0):
    classes, apart = len(rates), SEPARATION[len(rates)]
    labels = random.choice(classes, rows, p=rates)
    inputs = random.standard_normal((rows, classes), np.float32) * np.float32(np.hypot(1, noise))
    inputs[np.arange(rows), labels] += apart
    offsets = np.log(usual_rates(classes)) + np.linspace(0, 0.5, classes)
    return np.float32(2 * scale) * (apart * inputs + np.float32(offsets)), labels


def fitted(random, classes, rows, method):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of unseen classes
        return tsmix.fit_calibrator(*draw(random, rows, usual_rates(classes)), method=method)


def nll(calibrator, logits, labels):
    return reference.nll(tsmix.apply_calibrator(calibrator, logits), labels)


def adapt(calibrator, logits):
    """A refusal gains nothing."""
    try:
        return tsmix.adapt(calibrator, logits)
    except ValueError:
        return calibrator


def trial(seed, classes, fit_rows, new_rows, method="auto"):
    random, usual = np.random.default_rng(seed), usual_rates(classes)
    calibrator, found = fitted(random, classes, fit_rows, method), {}

    logits, labels = draw(random, new_rows, usual)
    still = tsmix.monitor(calibrator, logits)
    found["false alarm"] = still["verdict"] != "unchanged"
    adapted = adapt(calibrator, logits)
    found["needless cost"] = nll(adapted, logits, labels) - nll(calibrator, logits, labels)

    rates = random.dirichlet(np.full(classes, 0.5))
    logits, labels = draw(random, new_rows, rates)
    moved = tsmix.monitor(calibrator, logits)
    found["rates: rates_moved"] = moved["verdict"] == "rates_moved"
    found["rates: scores_moved"] = moved["verdict"] == "scores_moved"
    for name, result, truth in ("covers still", still, usual), ("covers moved", moved, rates):
        low, high = np.transpose(list(result["intervals"].values()))
        found[name] = np.mean((low <= truth) & (truth <= high))
    before, oracle = nll(calibrator, logits, labels), tsmix.adapt(calibrator, rates=rates)
    found["best gain"] = before - nll(oracle, logits, labels)
    found["gain"] = before - nll(adapt(calibrator, logits), logits, labels)

    for name, change in ("noisier", {"noise": 1.0}), ("rescaled", {"scale": 0.6}):
        verdict = tsmix.monitor(calibrator, draw(random, new_rows, usual, **change)[0])["verdict"]
        found[f"{name}: scores_moved"] = verdict == "scores_moved"
        found[f"{name}: rates_moved"] = verdict == "rates_moved"
    return found


def means(trials, *settings):
    found = collections.defaultdict(list)
    for seed in range(trials):
        for name, value in trial(seed, *settings).items():
            found[name].append(value)
    return {name: float(np.mean(values)) for name, values in found.items()}


def false_alarms(trials, classes, fit_rows, new_rows, periods, method="auto"):
    alarms = 0
    for seed in range(trials):
        random = np.random.default_rng(seed)
        calibrator = fitted(random, classes, fit_rows, method)
        logits, _ = draw(random, new_rows, usual_rates(classes))
        groups = np.arange(new_rows) % periods if periods > 1 else None
        alarms += tsmix.monitor(calibrator, logits, by=groups)["verdict"] != "unchanged"
    return alarms


def line(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


GRID = [
    (200, 2, 2000, 100),
    (200, 2, 2000, 1500),
    (60, 2, 2000, 100_000),
    (200, 10, 2000, 100),
    (200, 10, 2000, 1500),
    (60, 10, 2000, 100_000),
    (100, 100, 200, 1500),
    (100, 100, 500, 1500),
    (100, 100, 5000, 100),
    (100, 100, 5000, 1500),
    (5, 100, 5000, 100_000),
]

if __name__ == "__main__":
    for trials, *settings in GRID:
        x = means(trials, *settings)
        moved = [
            f"{x[f'{name}: {right}']:.0%}, {x[f'{name}: {wrong}']:.0%}"
            for name, right, wrong in [
                ("rates", "rates_moved", "scores_moved"),
                ("noisier", "scores_moved", "rates_moved"),
                ("rescaled", "scores_moved", "rates_moved"),
            ]
        ]
        line(
            *(f"{value:,}" for value in (*settings, trials)),
            f"{x['false alarm']:.1%}",
            f"{x['needless cost']:.4f}",
            f"{x['gain'] / x['best gain']:.0%}",
            f"{min(x['covers still'], x['covers moved']):.0%}",
            *moved,
        )
    for settings in (2, 2000, 12_000, 12), (10, 2000, 12_000, 12), (10, 2000, 10**6, 1):
        line(*(f"{x:,}" for x in settings), f"{false_alarms(60, *settings)} of 60")
