"""Groups and members beside their plain alternatives, by the NLL on fresh rows.

`python -m tests.calibrators.inputs_comparison DATA` prints the tables in docs/more-inputs.md.
DATA is the folder of real predictions that docs/contributing.md describes.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
from scipy import special

import tsmix
from tests.support.inputs import nll

SPLITS, GROUPS, FRESH = 10, 8, 20_000


def calibrated(logits, labels, new, **options):
    return tsmix.apply_calibrator(tsmix.fit_calibrator(logits, labels, **options), new)


def by_groups(known, new):
    """One calibrator for all, one for each group, and `groups=`."""
    (logits, labels, groups), (fresh, truth, places) = known, new
    one = calibrated(logits, labels, fresh)
    each = one.copy()
    for group in np.unique(groups):
        own = groups == group
        each[places == group] = calibrated(logits[own], labels[own], fresh[places == group])
    calibrator = tsmix.fit_calibrator(logits, labels, groups=groups)
    ours = tsmix.apply_calibrator(calibrator, fresh, groups=places)
    return [nll(x, truth) for x in (one, each, ours)]


def by_members(known, new):
    """The best member in hindsight, the two equal averages, and `member_axis=`."""
    (logits, labels), (fresh, truth) = known, new

    def after(pool):
        return nll(calibrated(pool(logits), labels, pool(fresh)), truth)

    return [
        min(after(lambda x, index=index: x[:, index]) for index in range(logits.shape[1])),
        after(lambda x: np.log(special.softmax(x, 2).mean(1).clip(1e-30))),
        after(lambda x: special.log_softmax(x, 2).clip(-30).mean(1)),
        nll(calibrated(logits, labels, fresh, member_axis=1), truth),
    ]


def simulated(classes, difference, size, seed):
    """Each group has a temperature and class biases of its own."""
    random = np.random.default_rng(seed)
    scales = 1.5 * np.exp(0.6 * difference * random.normal(size=(GROUPS, 1)))
    biases = difference * random.normal(size=(GROUPS, classes))

    def draw(size):
        groups = np.arange(GROUPS).repeat(size)
        truth = 2 * random.normal(size=(len(groups), classes))
        labels = np.argmax(truth + random.gumbel(size=truth.shape), axis=1)
        return np.float32((truth - biases[groups]) * scales[groups]), labels, groups

    return draw(size), draw(FRESH // GROUPS)


def splits(arrays, size):
    for seed in range(SPLITS):
        order = np.random.default_rng(seed).permutation(len(arrays[0]))
        yield [[x[rows] for x in arrays] for rows in (order[:size], order[size:][:FRESH])]


def show(name, size, compare, pairs):
    means = np.mean([compare(*pair) for pair in pairs], axis=0)
    print(f"| {name} | {size:,} | {' | '.join(f'{x:.4f}' for x in means)} |", flush=True)


def read(path):
    """`[N, M, K]` logits, the labels and the groups."""
    with np.load(path) as file:
        probs = file["probs"].swapaxes(0, 1)
        probs = probs if probs.ndim == 3 else np.stack([1 - probs, probs], axis=2)
        return np.float32(np.log(probs)), file["label"], file["group"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    data = Path(sys.argv[1])
    mmlu, adult = (read(data / "structured" / f"{x}.npz") for x in ("mmlu_llama", "adult"))
    for name, difference in ("alike", 0), ("a little apart", 0.3), ("far apart", 1):
        for size in (20, 200, 5000):
            pairs = (simulated(10, difference, size, x) for x in range(SPLITS if size < 999 else 2))
            show(f"Simulated, {name}", GROUPS * size, by_groups, pairs)
    for name, (logits, *rest), member, sizes in [
        ("MMLU, 16 subjects", mmlu, 0, (320, 1440)),
        ("Adult, naive Bayes, 2 groups", adult, 0, (100, 5000)),
        ("Adult, random forest, 2 groups", adult, 3, (100, 5000)),
    ]:
        for size in sizes:
            show(name, size, by_groups, splits([logits[:, member], *rest], size))
    print()
    names = "logits_cifar10_resnet50_test.npz", "probs_cifar10_wrn16_4.npz"
    files = [tsmix.load_predictions(data / "predictions" / name) for name in names]
    cifar = np.stack([file["logits"] for file in files], axis=1), files[0]["labels"]
    for name, arrays, sizes in [
        ("CIFAR-10, 2 networks", cifar, (500, 5000)),
        ("Adult, 10 models", adult, (300, 4000)),
        ("MMLU, 10 prompts", mmlu, (300, 1400)),
        ("German credit, 10 models", read(data / "structured" / "german_credit.npz"), (160,)),
    ]:
        for size in sizes:
            show(name, size, by_members, splits(arrays[:2], size))
