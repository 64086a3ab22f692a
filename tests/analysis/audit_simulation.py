"""How often a calibrated group is called out, and how often `compare`'s intervals cover.

`python -m tests.analysis.audit_simulation` prints the figures in docs/shipping.md.
"""

import numpy as np
from scipy import special

import tsmix
from tests.support import reference
from tsmix._src.analysis.audit import AuditOptions
from tsmix._src.analysis.compare import paired

_POOL = 200_000
KEYS = "nll", "ece", "smooth_ce"


def _pool(classes, rare, size=_POOL):
    """True logits, and labels drawn from them."""
    random = np.random.default_rng(classes)
    logits = np.log(classes + 2) * random.normal(size=(size, classes))
    logits[:, 1] -= 5 * rare
    return logits, np.argmax(logits + random.gumbel(size=logits.shape), axis=1)


def called_out(classes, rare, groups, rows, trials, sharper=1.0):
    """The shares of trials that call out the first group, and any other.

    The first group's logits are `sharper` times too large. The others are calibrated.
    """
    random, found = np.random.default_rng(0), []
    truth, _ = _pool(classes, rare, groups * rows)
    group = np.arange(len(truth)) // rows
    logits = truth * np.where(group == 0, sharper, 1)[:, None]
    for _ in range(trials):
        labels = np.argmax(truth + random.gumbel(size=truth.shape), axis=1)
        figures = tsmix.audit(logits, labels, groups=group)["groups"]
        bad = {name for name, x in figures.items() if x["miscalibrated"]}
        found.append(("0" in bad, bool(bad - {"0"})))
    return np.mean(found, axis=0)


def difference_coverage(classes, sharper, noise, rows, trials, keys=KEYS):
    """A calibrated model A, against a B that is `sharper` and has `noise` of its own."""
    random, (a, _) = np.random.default_rng(0), _pool(classes, False)
    b = sharper * (a + noise * random.normal(size=a.shape))
    posterior = special.softmax(a, axis=1)
    # Against the posterior, the labels add no noise to the true values.
    truths = [tsmix.audit(x, posterior, seed=None) for x in (a, b)]
    assert np.isclose(truths[1]["nll"], reference.nll(b, posterior))
    covered = []
    for seed in range(trials):
        some = random.choice(len(a), rows)
        drawn = np.argmax(a[some] + random.gumbel(size=(rows, classes)), axis=1)
        models = [tsmix.Predictions(x[some], drawn) for x in (a, b)]
        found = paired(models, AuditOptions(None, "top_label", 15), seed)
        covered.append(
            [found[k]["low"] <= truths[1][k] - truths[0][k] <= found[k]["high"] for k in keys]
        )
    return dict(zip(keys, np.mean(covered, axis=0).tolist(), strict=True))


if __name__ == "__main__":
    for classes, rare in ((2, False), (2, True), (100, False)):
        for rows in (100, 1000):
            first, others = called_out(classes, rare, 20, rows, 100, sharper=2)
            print(f"{classes=} {rare=} {rows=}: found {first:.0%}, false alarms {others:.0%}")
    for classes in (2, 100):
        for sharper, noise in ((1, 0.1), (1.1, 0.5), (2, 0)):
            for rows in (200, 5000):
                keys = (*KEYS, "adaptive_ce", "average_ce", "maximum_ce")
                found = difference_coverage(classes, sharper, noise, rows, 100, keys)
                print(f"{classes=} {sharper=} {noise=} {rows=}: {found}", flush=True)
