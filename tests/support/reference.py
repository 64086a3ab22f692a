"""The definitions, written plainly in float64, and data to try them on."""

import functools

import numpy as np
from scipy import optimize, special


def predictions(seed, rows=200, classes=4, temperature=2.0):
    """Float32 logits whose labels follow softmax(logits / temperature)."""
    random = np.random.default_rng(seed)
    truth = 2 * random.standard_normal((rows, classes))
    labels = np.argmax(truth + random.gumbel(size=truth.shape), axis=1)
    return (temperature * truth).astype(np.float32), labels.astype(np.int32)


def softmax(logits):
    return special.softmax(np.asarray(logits, np.float64), axis=-1)


def targets(labels, classes):
    labels = np.asarray(labels)
    return labels.astype(np.float64) if labels.dtype.kind == "f" else np.eye(classes)[labels]


def losses(logits, labels):
    log_probs = special.log_softmax(np.asarray(logits, np.float64), axis=-1)
    shares = targets(labels, log_probs.shape[-1])
    return -np.sum(shares * np.where(shares > 0, log_probs, 0), axis=-1)


def nll(logits, labels):
    return losses(logits, labels).mean()


def kl(logits, labels):
    return nll(logits, labels) - special.entr(targets(labels, logits.shape[1])).sum(1).mean()


def brier(logits, labels):
    probs = softmax(logits)
    errors = ((probs[:, None, :] - np.eye(probs.shape[1])) ** 2).sum(-1)
    return (targets(labels, probs.shape[1]) * errors).sum(1).mean()


def accuracy(logits, labels):
    return forecasts(logits, labels)[0][1].mean()


def temperature(logits, labels, weights=None):
    logits = np.asarray(logits, np.float64)
    logits = logits - logits.max(1, keepdims=True)
    finite = np.where(np.isfinite(logits), logits, 0)
    shares = targets(labels, logits.shape[1])
    shares /= shares.sum(1, keepdims=True)

    def slope(log_t):
        per_row = ((softmax(logits / np.exp(log_t)) - shares) * finite).sum(1)
        return np.average(per_row, weights=weights)

    return np.exp(optimize.brentq(slope, -100, 100, xtol=1e-13))


def forecasts(logits, labels, mode="top_label"):
    probs = softmax(logits)
    shares = targets(labels, probs.shape[1])
    if mode == "top_label":
        return [(probs.max(1), shares[np.arange(len(probs)), probs.argmax(1)])]
    classes = [1] if mode == "positive_class" else range(probs.shape[1])
    return [(probs[:, k], shares[:, k]) for k in classes]


def bins(confidence, outcome, num_bins, equal_mass=False):
    """The non-empty bins' (confidences, outcomes)."""
    if equal_mass:
        ranks = [-(-j * len(confidence) // num_bins) - 1 for j in range(1, num_bins)]
        inner = np.sort(confidence)[ranks]
    else:
        inner = np.arange(1, num_bins) / num_bins
    index = np.searchsorted(inner, confidence)
    return [(confidence[index == b], outcome[index == b]) for b in np.unique(index)]


def binned(kind, logits, labels, mode="top_label", num_bins=15):
    errors = []
    for confidence, outcome in forecasts(logits, labels, mode):
        groups = bins(confidence, outcome, num_bins, kind in ("adaptive", "debiased"))
        shares = np.array([len(c) for c, _ in groups]) / len(confidence)
        gaps = np.array([abs(c.mean() - o.mean()) for c, o in groups])
        if kind == "debiased":
            noise = [o.var(ddof=1) / len(o) if len(o) > 1 else np.nan for _, o in groups]
            errors.append(np.nansum(shares * (gaps**2 - noise)))
        else:
            errors.append({"average": gaps.mean(), "maximum": gaps.max()}.get(kind, shares @ gaps))
    return max(errors) if kind == "maximum" else np.mean(errors)


def smooth_at(confidence, outcome, bandwidth):
    """By the method of images, with no grid under the data and no Fourier transform."""
    points = (np.arange(1000)[:, None] + 0.5) / 1000
    images = np.concatenate([shift + sign * confidence for shift in (-2, 0, 2) for sign in (-1, 1)])
    near = np.abs(images - 0.5) < 0.5 + 6 * bandwidth
    kernel = np.exp(-0.5 * ((points - images[near]) / bandwidth) ** 2)
    density = kernel @ np.tile(confidence - outcome, 6)[near] / (bandwidth * np.sqrt(2 * np.pi))
    return np.abs(density).mean() / len(confidence)


@functools.cache
def _fixed_point(confidence, outcome):
    pair = np.array(confidence), np.array(outcome)
    return optimize.newton(lambda s: smooth_at(*pair, s) - s, 0.05, tol=1e-8)


def smooth(logits, labels, mode="top_label"):
    return np.mean([_fixed_point(*map(tuple, pair)) for pair in forecasts(logits, labels, mode)])


# By metric key. The calibration errors also take a `mode`.
FORMULAS = {
    "accuracy": accuracy,
    "nll": nll,
    "brier": brier,
    "ece": functools.partial(binned, "expected"),
    "adaptive_ce": functools.partial(binned, "adaptive"),
    "average_ce": functools.partial(binned, "average"),
    "maximum_ce": functools.partial(binned, "maximum"),
    "smooth_ce": smooth,
    "kl": kl,
}
