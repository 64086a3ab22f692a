"""The promises, on models whose truth is known.

`python -m tests.decisions.simulation` prints the tables in docs/decisions.md.
"""

import warnings

import numpy as np

import tsmix
from tests.support import reference

FRESH = 2000


def world(kind, classes, rows, random):
    """Logits, each row's true posterior, and the keywords of a fit to the first `rows`."""
    total, options = rows + FRESH, {}
    truth = 2.5 * random.standard_normal((total, classes))
    logits, posterior = 2 * truth + np.linspace(0, 2, classes), reference.softmax(truth)
    if kind == "one-hot":
        logits = np.where(np.eye(classes)[truth.argmax(1)], 0, -np.inf)
    if kind == "tied":
        logits = np.round(logits / 4) * 4
    labels = np.argmax(truth + random.gumbel(size=truth.shape), axis=1)[:rows]
    if kind == "votes":
        labels = random.multinomial(5, posterior[:rows]) / 5
    if kind == "copies":  # each case is one row, five times
        options["cases"] = np.arange(rows) // 5
        logits[:rows], labels = logits[options["cases"]], labels[options["cases"]]
    weights = np.ones(total)
    if kind == "weighted":  # doubtful rows weigh more
        weights = 1 + 3 * (1 - posterior.max(1))
        options["weights"] = 1000 * weights[:rows]
    fresh = logits[rows:], posterior[rows:], weights[rows:]
    return (logits[:rows], labels), options, fresh


def decided(kind, classes, rows, seed, **rules):
    known, options, (logits, posterior, weights) = world(
        kind, classes, rows, np.random.default_rng(seed)
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of rare classes
        calibrator = tsmix.fit_calibrator(*known, **options, **rules)
    return tsmix.decide(calibrator, logits), posterior, weights


def coverage(kind, classes, rows, trials, **rules):
    """The mean over the trials, and its standard error; with `per_class`, for each class."""
    found = []
    for seed in range(trials):
        decisions, posterior, weights = decided(kind, classes, rows, seed, **rules)
        covered, total = weights @ (decisions.sets * posterior), weights @ posterior
        found.append(covered / total if rules.get("per_class") else covered.sum() / total.sum())
    return np.mean(found, 0), np.std(found, 0, ddof=1) / np.sqrt(trials)


def abstention(kind, classes, rows, trials, **rules):
    """The trials that were refused, those that broke the promise, and the mean share answered."""
    errors, shares = [], []
    for seed in range(trials):
        try:
            decisions, posterior, weights = decided(kind, classes, rows, seed, **rules)
        except ValueError:
            continue
        wrong = 1 - posterior[np.arange(FRESH), decisions.predicted]
        errors.append(np.average(wrong, weights=weights * decisions.answered))
        shares.append(np.average(decisions.answered, weights=weights))
    broken = int(np.sum(np.array(errors) > rules["max_error"]))
    return trials - len(errors), broken, float(np.mean(shares)) if shares else 0


if __name__ == "__main__":
    for kind, classes, rows, trials in [
        ("plain", 2, 30, 1000),
        ("plain", 10, 300, 400),
        ("plain", 100, 100, 600),
        ("plain", 1000, 300, 200),
        ("tied", 10, 300, 200),
        ("one-hot", 10, 300, 200),
        ("votes", 10, 300, 200),
        ("weighted", 10, 300, 200),
        ("copies", 10, 500, 200),
    ]:
        mean, error = coverage(kind, classes, rows, trials, coverage=0.9)
        print(f"| {kind} | {classes:,} | {rows} | {trials:,} | {mean:.1%} ± {100 * error:.1f} |")
    means, _ = coverage("plain", 10, 600, 200, coverage=0.9, per_class=True)
    print(f"Per class: {means.min():.1%} to {means.max():.1%}\n")
    for kind, classes, rows, limit in [
        ("plain", 2, 300, 0.1),
        ("plain", 2, 3000, 0.02),
        ("plain", 10, 3000, 0.1),
        ("plain", 100, 1000, 0.2),
        ("tied", 2, 1000, 0.1),
        ("votes", 10, 1000, 0.2),
        ("weighted", 10, 1000, 0.2),
        ("copies", 2, 2000, 0.1),
    ]:
        refused, broken, share = abstention(kind, classes, rows, 200, max_error=limit)
        print(
            f"| {kind} | {classes} | {rows:,} | {limit:.0%} | {refused} | {broken} | {share:.0%} |"
        )
