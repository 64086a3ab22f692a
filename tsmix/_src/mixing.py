"""Mixup and d-Mixup: convex combinations of examples and of their labels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import as_labels, blank_masked
from tsmix._src.losses import soft_labels, softmax_cross_entropy
from tsmix._src.simplex import as_concentration, draw_weights


def mixup(
    key: jax.Array,
    inputs: Any,
    labels: ArrayLike,
    *,
    num_classes: int,
    d: int = 1,
    alpha: jax.typing.ArrayLike = 1.0,
    per_example: bool = False,
    mask: ArrayLike | None = None,
) -> tuple[Any, jax.Array]:
    """Mixes each example with `d` partners from its batch (Eq. 3.4 and 3.5).

    The partners come from `d` independent permutations of the batch, the weights from
    `sample_simplex`. Inside `pmap` or `shard_map`, give each device its own key:
    `jax.random.fold_in(key, jax.lax.axis_index(name))`.

    Args:
      key: A random key.
      inputs: An array `[N, ...]`, or a pytree of them; all are mixed alike.
      labels: Integers `[N]` or soft labels `[N, K]`.
      num_classes: K.
      d: Partners per example: 1 is ordinary Mixup, 0 is no mixing.
      alpha: The Dirichlet concentration of the weights; 1 is uniform.
      per_example: Draw weights for each example, not once for the batch.
      mask: Booleans `[N]`. A masked row is nobody's partner, and comes back as zeros with the
        label 0; pass the same mask to the loss.

    Returns:
      The mixed inputs and soft labels `[N, K]`. Integer inputs become float32. A bad label makes
      NaN of the soft labels that it goes into.

    >>> import jax, tsmix
    >>> x, y = tsmix.mixup(jax.random.key(0), jax.numpy.eye(3), [0, 1, 2], num_classes=3, d=2)
    >>> bool((x == y).all())
    True
    """
    inputs, labels = _as_batch(inputs, labels, num_classes)
    return _mixup(
        key,
        inputs,
        labels,
        as_concentration(alpha),
        arguments.as_mask(mask, jnp.shape(labels)[:1]),
        num_classes=num_classes,
        d=arguments.require_int("d", d, 0),
        per_example=bool(per_example),
    )


def mix_examples(
    inputs: Any, labels: ArrayLike, indices: ArrayLike, weights: ArrayLike, *, num_classes: int
) -> tuple[Any, jax.Array]:
    """As `mixup`, with partners and weights of your own, both `[M, d + 1]`.

    Row `i` of the result is the sum over `j` of `weights[i, j] * inputs[indices[i, j]]`. An index
    outside the batch, or weights off the simplex, make that row NaN.

    >>> import tsmix
    >>> x, y = tsmix.mix_examples([0, 8], [0, 1], [[0, 1]], [[0.75, 0.25]], num_classes=2)
    >>> x.tolist(), y.tolist()
    ([2.0], [[0.75, 0.25]])
    """
    inputs, labels = _as_batch(inputs, labels, num_classes)
    partners = arguments.as_array("indices", indices)
    shares = arguments.as_floats("weights", weights)
    if not jnp.issubdtype(partners.dtype, jnp.integer):
        raise TypeError(f"indices must be integers, not {partners.dtype}")
    if partners.ndim != 2 or partners.shape[1] == 0 or shares.shape != partners.shape:
        raise ValueError(
            "indices and weights must share a shape [M, d + 1], "
            f"not {partners.shape} and {shares.shape}"
        )
    return _mix_examples(inputs, labels, arguments.as_indices(partners), shares, num_classes)


def mixup_loss(
    key: jax.Array,
    apply_fn: Callable[[Any], Any],
    inputs: Any,
    labels: ArrayLike,
    *,
    num_classes: int,
    d: int = 1,
    alpha: jax.typing.ArrayLike = 1.0,
    per_example: bool = False,
    mask: ArrayLike | None = None,
    label_smoothing: jax.typing.ArrayLike = 0.0,
    regmixup: bool = False,
    has_aux: bool = False,
) -> Any:
    """The mean d-Mixup cross-entropy of a batch (Eq. 3.5): `mixup`, your model, then the loss.

    `apply_fn(inputs)` gives logits, or `(logits, aux)` with `has_aux`; the result is then
    `(loss, aux)`. It is called once and not jitted here, so it may be an NNX module. With
    `regmixup` (Pinto et al., arXiv 2206.14502) it gets the clean batch followed by the mixed one,
    and the result is the sum of the two mean losses. A batch with every row masked has loss 0.

    >>> import jax, tsmix
    >>> x, y = jax.numpy.ones((4, 3)), [0, 1, 1, 0]
    >>> def loss(w):
    ...     return tsmix.mixup_loss(jax.random.key(0), lambda x: x @ w, x, y, num_classes=2, d=2)
    >>> round(float(loss(jax.numpy.zeros((3, 2)))), 4)
    0.6931
    """
    mix = functools.partial(mixup, key, inputs, labels, num_classes=num_classes, mask=mask)
    batch = mix(d=d, alpha=alpha, per_example=per_example)
    kept = jnp.ones(len(batch[1]), bool) if mask is None else jnp.asarray(mask)
    count = jnp.maximum(kept.sum(), 1)
    if regmixup:
        batch, kept = concatenate((mix(d=0), kept), (batch, kept))
    outputs = apply_fn(batch[0])
    logits, aux = outputs if has_aux else (outputs, None)
    losses = softmax_cross_entropy(logits, batch[1], mask=kept, label_smoothing=label_smoothing)
    loss = losses.sum() / count.astype(losses.dtype)
    return (loss, aux) if has_aux else loss


def concatenate(*trees: Any) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


@functools.partial(jax.jit, static_argnames=("num_classes", "d", "per_example"))
def _mixup(
    key: jax.Array,
    inputs: Any,
    labels: jax.Array,
    alpha: jax.Array | None,
    mask: jax.Array | None,
    *,
    num_classes: int,
    d: int,
    per_example: bool,
) -> tuple[Any, jax.Array]:
    count = len(labels)
    weight_key, partner_key = jax.random.split(key)
    weights = draw_weights(weight_key, alpha, (count if per_example else 1, d + 1))
    partners = _draw_partners(partner_key, count, d, mask)
    if mask is not None:
        inputs = jax.tree.map(lambda leaf: _zero_masked(leaf, mask), inputs)
    targets = _targets(blank_masked(labels, mask), num_classes)
    return jax.tree.map(lambda leaf: _combine(leaf, partners, weights), (inputs, targets))


@functools.partial(jax.jit, static_argnames="num_classes")
def _mix_examples(
    inputs: Any, labels: jax.Array, partners: jax.Array, weights: jax.Array, num_classes: int
) -> tuple[Any, jax.Array]:
    valid = validity.on_simplex(weights) & validity.in_range(partners, len(labels)).all(-1)
    weights = validity.poison(weights, valid)
    batch = inputs, _targets(labels, num_classes)
    return jax.tree.map(lambda leaf: _combine(leaf, partners, weights), batch)


def _draw_partners(key: jax.Array, count: int, d: int, mask: jax.Array | None) -> jax.Array:
    """`[N, d + 1]`: each row itself, then `d` permutations that leave masked rows in place."""
    rows = jnp.arange(count, dtype=jnp.int32)

    def permutation(partner: jax.Array) -> jax.Array:
        ranks = jax.random.bits(jax.random.fold_in(key, partner), (count,), jnp.uint32)
        if mask is None:
            return jnp.argsort(ranks).astype(jnp.int32)
        shuffled = jnp.lexsort((_zero_masked(ranks, mask), ~mask)).astype(jnp.int32)
        return rows.at[jnp.argsort(~mask)].set(shuffled)

    return jnp.concatenate([rows[None], jax.vmap(permutation)(jnp.arange(d))]).T


def _combine(leaf: jax.Array, partners: jax.Array, weights: jax.Array) -> jax.Array:
    """Adds one partner at a time, so that memory does not grow with d."""
    dtype = arguments.wide_dtype(leaf)

    def term(rows: jax.Array, shares: jax.Array) -> jax.Array:
        return shares.astype(dtype).reshape(-1, *(1,) * (leaf.ndim - 1)) * leaf[rows].astype(dtype)

    total, _ = jax.lax.scan(
        lambda total, column: (total + term(*column), None),
        term(partners[:, 0], weights[:, 0]),
        (partners.T[1:], weights.T[1:]),
        unroll=4,
    )
    return total.astype(leaf.dtype)


def _targets(labels: jax.Array, num_classes: int) -> jax.Array:
    targets = soft_labels(labels, num_classes, arguments.wide_dtype(labels))
    valid = validity.valid_labels(labels, num_classes)
    if labels.dtype.itemsize < 4 and arguments.is_floating(labels):
        targets /= targets.sum(-1, keepdims=True)  # float32 labels are held to a tighter sum
    return validity.poison(targets, valid)


def _zero_masked(leaf: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask.reshape(mask.shape + (1,) * (leaf.ndim - 1)), leaf, jnp.zeros_like(leaf))


def _as_batch(inputs: Any, labels: ArrayLike, num_classes: int) -> tuple[Any, Any]:
    arguments.require_int("num_classes", num_classes, 2)
    inputs = jax.tree.map(
        lambda leaf: arguments.as_floats("inputs", leaf), inputs, is_leaf=_is_list_of_numbers
    )
    shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"inputs must be arrays that share their first axis, not shapes {shapes}")
    return inputs, as_labels(labels, (shapes[0][0], num_classes), "(batch size, num_classes)")


def _is_list_of_numbers(node: Any) -> bool:
    """Tells a nested list that spells an array from a list that holds arrays."""
    return isinstance(node, list) and all(jnp.ndim(leaf) == 0 for leaf in jax.tree.leaves(node))
