"""The formulas of docs/serving.md, read in float64 from the JSON alone."""

import numpy as np
from scipy.special import expit, log_softmax, softmax


def calibrate(fields, logits):
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.array([_row(fields, z) for z in np.float64(logits)])


def _labels(f, z):
    if "clip" in f:
        z = z.clip(-np.log(1 / f["clip"] - 1), np.log(1 / f["clip"] - 1))
    moved = np.where(np.isfinite(z), z * f["label_slopes"] + f["label_biases"], z)
    shared = {key: x for key, x in f.items() if key not in ("clip", "label_slopes")}
    return np.array([np.diff(_row(shared, np.minimum([-t, t], 0)))[0] for t in moved])


def _row(f, z):
    if "label_slopes" in f:
        return _labels(f, z)
    if "absent_options" in f:
        rest = {key: x for key, x in f.items() if key != "absent_options"}
        return np.where(np.isneginf(z), z, _row(rest, z))
    if "mask_gap" in f:
        z = np.where(z.max() - z >= f["mask_gap"], -np.inf, z)
    if "clip" in f:
        z = np.maximum(log_softmax(z), np.log(f["clip"]))
    method, size, smoothing = f["method"], len(z), f.get("smoothing", 0)
    u, p = log_softmax(z / f.get("unit", 1)), softmax(z)

    def fill(v):
        if np.isneginf(v).any() and smoothing > 0:
            return np.log((1 - smoothing) * softmax(v) + smoothing / size)
        return v

    def mix(c):
        trust, own = f.get("trust", 1), np.divide(c, sum(c)) if sum(c) else p
        return np.log((1 - smoothing) * (trust * own + (1 - trust) * np.exp(u)) + smoothing / size)

    if method == "temperature":
        return z / f["temperature"]
    if method == "curve":
        a = [-np.inf, *f["knots"], 0]
        return fill(sum(s * (u.clip(a[i], a[i + 1]) - a[i + 1]) for i, s in enumerate(f["slopes"])))
    if method in ("temperature_bias", "vector", "matrix"):
        x = np.maximum(u, -30)
        v = f["scale"] * np.maximum(u, -1e9) + f["bias"] + x * f.get("diagonal", 0)
        v += x @ f.get("matrix", np.zeros((size, size)))
        return fill(np.where(np.isneginf(u), u, v))
    if method == "overlap":
        q = np.zeros(size)
        for j, mass in enumerate(np.exp(u)):
            given = np.where(np.arange(size) == j, 0, mass * f["spread"][j] / (size - 1))
            for partner, share in zip(f["partners"][j], f["shares"][j], strict=True):
                given[partner] += mass * share
            q += given
            q[j] += mass - given.sum()
        return np.log(q)
    if method == "histogram":
        bins = np.maximum(np.ceil(p * len(f["values"][0])) - 1, 0).astype(int)
        return mix([f["values"][k][b] for k, b in enumerate(bins)])
    if method == "isotonic":
        knots = expit(f["knots"]) if "unit" in f else f["knots"]
        return mix([np.interp(p[k], knots[k], f["values"][k]) for k in range(size)])
    assert method == "auto"
    total = -np.inf
    for member in (key.removesuffix(".share") for key in f if key.endswith(".share")):
        y = z
        for name in member.split("+"):
            prefix = f"{member}.{name}."
            own = {key.removeprefix(prefix): x for key, x in f.items() if key.startswith(prefix)}
            y = _row(own | {"method": name}, y)
        total = np.logaddexp(total, np.log(f[f"{member}.share"]) + log_softmax(y))
    return log_softmax(fill(total) + f["level"]) if "level" in f else fill(total)
