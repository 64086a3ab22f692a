"""Mixup and d-Mixup: convex combinations of examples and of their labels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.formulas import soft_labels
from tsmix._src.core.intake import as_labels
from tsmix._src.core.predictions import blank_masked
from tsmix._src.core.sharding import kernel
from tsmix._src.mixing.losses import Objective, row_losses, softmax_cross_entropy, transformed
from tsmix._src.mixing.simplex import Recipe

_REGMIXUP_ALPHA = 10.0  # its authors use 10 to 20, which mixes near the middle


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
      inputs: An array `[N, ...]`, or a pytree of them; all are mixed alike. Integers are taken as
        quantities, such as pixels. For token ids, pass their embeddings.
      labels: Integers `[N, ...]` or soft labels `[N, ..., K]`. Those of a row's tokens or pixels
        are mixed as the row is. Integers `[N, K]` are read as one-hot rows, so give sequences of
        exactly K tokens as soft labels. A row of 0s and 1s may be multi-hot, with any number of
        1s. Those are for a sigmoid loss: the softmax losses, `mixup_loss` too, give NaN for them.
      num_classes: K.
      d: Partners per example: 1 is ordinary Mixup, 0 is no mixing.
      alpha: The Dirichlet concentration of the weights; 1 is uniform.
      per_example: Draw weights for each example, not once for the batch.
      mask: Booleans `[N]`. A masked row is nobody's partner, and comes back as zeros with the
        label 0; pass the same mask to the loss. Or booleans `[N, ...]`, one for each label, if the
        inputs begin with those axes too: where a partner is masked, a token keeps that share.

    Returns:
      The mixed inputs and soft labels `[N, ..., K]`, each sharded as it came. Integer inputs become
      float32. A bad label makes NaN of the soft labels that it goes into.

    Raises:
      ValueError: If the shapes do not fit, or `d` or `alpha` is out of range.
      TypeError: For an array of the wrong dtype, or a `d` that is no Python integer.

    Example:
      >>> import jax, tsmix
      >>> x, y = tsmix.mixup(jax.random.key(0), jax.numpy.eye(3), [0, 1, 2], num_classes=3, d=2)
      >>> bool((x == y).all())
      True
    """
    inputs, labels = as_batch(inputs, labels, num_classes)
    recipe = Recipe.of(alpha, d, per_example)
    return _mixup(key, inputs, labels, _as_mask(mask, inputs, labels), recipe, num_classes)


def mix_examples(
    inputs: Any, labels: ArrayLike, indices: ArrayLike, weights: ArrayLike, *, num_classes: int
) -> tuple[Any, jax.Array]:
    """As `mixup`, with partners and weights of your own.

    Args:
      inputs: As for `mixup`.
      labels: As for `mixup`.
      indices: Integers `[M, d + 1]`: the rows that go into each result.
      weights: Their weights `[M, d + 1]`, which sum to 1 in each row.
      num_classes: K.

    Returns:
      Inputs, whose row `i` is the sum over `j` of `weights[i, j] * inputs[indices[i, j]]`, and
      soft labels `[M, ..., K]`. A bad index, or weights off the simplex, make a row NaN.

    Raises:
      ValueError: If the shapes do not fit.
      TypeError: If `indices` are not integers.

    Example:
      >>> import tsmix
      >>> x, y = tsmix.mix_examples([0, 8], [0, 1], [[0, 1]], [[0.75, 0.25]], num_classes=2)
      >>> x.tolist(), y.tolist()
      ([2.0], [[0.75, 0.25]])
    """
    inputs, labels = as_batch(inputs, labels, num_classes)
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
    alpha: jax.typing.ArrayLike | None = None,
    per_example: bool = False,
    mask: ArrayLike | None = None,
    label_smoothing: jax.typing.ArrayLike = 0.0,
    regmixup: bool = False,
    has_aux: bool = False,
) -> Any:
    """The mean d-Mixup cross-entropy of a batch (Eq. 3.5): `mixup`, your model, then the loss.

    Args:
      key: A random key.
      apply_fn: From inputs to logits. It is called once and not jitted here, so it may be an NNX
        module.
      inputs: As for `mixup`.
      labels: As for `mixup`.
      num_classes: K.
      d: As for `mixup`.
      alpha: As for `mixup`. By default 1, or 10 with `regmixup`.
      per_example: As for `mixup`.
      mask: As for `mixup`. A batch with every row masked has loss 0.
      label_smoothing: As for `softmax_cross_entropy`.
      regmixup: Give `apply_fn` the clean batch followed by the mixed one, and add the two mean
        losses (Pinto et al., arXiv 2206.14502).
      has_aux: Whether `apply_fn` returns `(logits, aux)`.

    Returns:
      The mean loss of the labels that are kept, or `(loss, aux)`. It is NaN if a label or a logit
      is bad.

    Raises:
      ValueError: As `mixup` does, or if the logits are not `[N, ..., K]`, as the labels are.
      TypeError: As `mixup` does.

    Example:
      >>> import jax, tsmix
      >>> key, x, y = jax.random.key(0), jax.numpy.eye(3), [0, 1, 2]
      >>> round(float(tsmix.mixup_loss(key, lambda x: 0 * x, x, y, num_classes=3, d=2)), 4)
      1.0986
    """
    inputs, labels = as_batch(inputs, labels, num_classes)
    kept = _as_mask(mask, inputs, labels)
    alpha = default_alpha(regmixup) if alpha is None else alpha
    objective = mixup_objective(d, alpha, per_example, regmixup, label_smoothing, kept)
    inputs, targets = transformed(objective, key, inputs, as_targets(labels, num_classes, kept))
    outputs = apply_fn(inputs)
    logits, aux = outputs if has_aux else (outputs, None)
    losses = row_losses(objective, arguments.as_floats("logits", logits), targets)
    count = losses.size if kept is None else (1 + bool(regmixup)) * _spread(kept, labels).sum()
    loss = losses.sum() / jnp.maximum(count, 1).astype(losses.dtype)
    return (loss, aux) if has_aux else loss


def default_alpha(regmixup: bool) -> float:
    return _REGMIXUP_ALPHA if regmixup else 1.0


def mixup_objective(
    d: int,
    alpha: jax.typing.ArrayLike,
    per_example: bool,
    regmixup: bool,
    label_smoothing: jax.typing.ArrayLike,
    mask: jax.Array | None = None,
) -> Objective:
    """ERM at `d = 0`, d-Mixup and RegMixup, each with or without label smoothing."""
    arguments.require_int("d", d, 0)
    arguments.positive_scalar("alpha", alpha)
    arguments.bounded_scalar("label_smoothing", label_smoothing, 0, 1)
    copies = 2 if regmixup else 1

    def transform(key: jax.Array, inputs: Any, targets: jax.Array) -> tuple[Any, jax.Array]:
        clean = mixed = _zero_masked(inputs, mask), targets
        if d:
            options: Any = {"d": d, "alpha": alpha, "per_example": per_example, "mask": mask}
            mixed = mixup(key, inputs, targets, num_classes=targets.shape[-1], **options)
        return jax.tree.map(lambda *x: jnp.concatenate(x), clean, mixed) if regmixup else mixed

    def loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
        kept = None if mask is None else _spread(jnp.concatenate([mask] * copies), targets)
        losses = softmax_cross_entropy(logits, targets, mask=kept, label_smoothing=label_smoothing)
        return copies * losses  # RegMixup adds the means of its two halves

    return Objective(transform, loss)


@kernel(static_argnames="num_classes", like=lambda _, x, y, *__: (x, y))
def _mixup(
    key: jax.Array,
    inputs: Any,
    labels: jax.Array,
    mask: jax.Array | None,
    recipe: Recipe,
    num_classes: int,
) -> tuple[Any, jax.Array]:
    count = labels.shape[0]
    weight_key, partner_key = jax.random.split(key)
    weights = recipe.draw_weights(weight_key, count)
    kept_rows = None if mask is None else mask.any(tuple(range(1, mask.ndim)))
    partners = draw_partners(partner_key, count, recipe.d, kept_rows)

    def mix(leaf: jax.Array) -> jax.Array:
        def take(rows: jax.Array) -> jax.Array:
            if mask is None or mask.ndim == 1:
                return leaf[rows]
            return jnp.where(_leading(mask & mask[rows], leaf), leaf[rows], leaf)

        # The first term is the batch as it lies, so on an Auto mesh the sum keeps its sharding.
        return combine(leaf, take, partners, weights)

    return jax.tree.map(mix, (_zero_masked(inputs, mask), as_mixable(labels, num_classes, mask)))


@kernel(static_argnames="num_classes", like=lambda inputs, labels, *_: (inputs, labels))
def _mix_examples(
    inputs: Any, labels: jax.Array, partners: jax.Array, weights: jax.Array, num_classes: int
) -> tuple[Any, jax.Array]:
    valid = validity.on_simplex(weights) & validity.in_range(partners, labels.shape[0]).all(-1)
    weights = validity.poison(weights, valid)

    def mix(leaf: jax.Array) -> jax.Array:
        return combine(leaf[partners[:, 0]], lambda rows: leaf[rows], partners.T[1:], weights)

    return jax.tree.map(mix, (inputs, as_mixable(labels, num_classes)))


def draw_partners(key: jax.Array, count: int, d: int, mask: jax.Array | None) -> jax.Array:
    """`[d, N]`: permutations that leave masked rows in place."""
    rows = jnp.arange(count, dtype=jnp.int32)

    def permutation(partner: jax.Array) -> jax.Array:
        ranks = jax.random.bits(jax.random.fold_in(key, partner), (count,), jnp.uint32)
        if mask is None:
            return jnp.argsort(ranks).astype(jnp.int32)
        shuffled = jnp.lexsort((_zero_masked(ranks, mask), ~mask)).astype(jnp.int32)
        return rows.at[jnp.argsort(~mask)].set(shuffled)

    return jax.vmap(permutation)(jnp.arange(d))


def combine(
    first: jax.Array,
    take: Callable[[jax.Array], jax.Array],
    partners: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """Adds one partner at a time, so that memory does not grow with d."""
    dtype = arguments.wide_dtype(first)

    def term(values: jax.Array, shares: jax.Array) -> jax.Array:
        return _leading(shares.astype(dtype), values) * values.astype(dtype)

    def add(total: jax.Array, partner: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        rows, shares = partner
        return total + term(take(rows), shares), None

    total, _ = jax.lax.scan(add, term(first, weights[:, 0]), (partners, weights.T[1:]), unroll=4)
    return total.astype(first.dtype)


@kernel(static_argnames="num_classes", like=lambda labels, *_: labels)
def as_targets(labels: jax.Array, num_classes: int, mask: jax.Array | None = None) -> jax.Array:
    """Soft labels, which are NaN where a label is bad."""
    labels = blank_masked(labels, None if mask is None else _spread(mask, labels))
    targets = soft_labels(labels, num_classes, arguments.wide_dtype(labels))
    valid = validity.valid_labels(labels, num_classes)
    if labels.dtype.itemsize < 4 and arguments.is_floating(labels):
        targets /= targets.sum(-1, keepdims=True)  # float32 labels are held to a tighter sum
    return validity.poison(targets, valid)


def as_mixable(labels: jax.Array, num_classes: int, mask: jax.Array | None = None) -> jax.Array:
    """As `as_targets`, but a multi-hot row is good."""
    if not arguments.is_floating(labels):
        return as_targets(labels, num_classes, mask)
    labels = blank_masked(labels, None if mask is None else _spread(mask, labels))
    is_multi_hot = ((labels == 0) | (labels == 1)).all(-1)
    targets = as_targets(labels, num_classes, ~is_multi_hot)
    return jnp.where(is_multi_hot[..., None], labels.astype(targets.dtype), targets)


def _leading(values: jax.Array, array: jax.Array) -> jax.Array:
    """Lines `values` up with the first axes of `array`."""
    return values.reshape(values.shape + (1,) * (array.ndim - values.ndim))


def _zero_masked(tree: Any, mask: jax.Array | None) -> Any:
    if mask is None:
        return tree
    return jax.tree.map(lambda x: jnp.where(_leading(mask, x), x, jnp.zeros_like(x)), tree)


def _spread(mask: jax.Array, labels: jax.Array) -> jax.Array:
    """One entry for each label."""
    kept = jnp.ones(_label_shape(labels), bool)
    return _leading(mask, kept) & kept


def _label_shape(labels: jax.Array) -> tuple[int, ...]:
    return labels.shape[:-1] if arguments.is_floating(labels) else labels.shape


def _as_mask(mask: ArrayLike | None, inputs: Any, labels: jax.Array) -> Any:
    if mask is None or arguments.as_array("mask", mask).ndim < 2:
        return arguments.as_mask(mask, labels.shape[:1])
    kept = arguments.as_mask(mask, _label_shape(labels))
    shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
    if any(shape[: kept.ndim] != kept.shape for shape in shapes):
        raise ValueError(
            f"a mask of shape {kept.shape} needs inputs that begin with those axes, not shapes "
            f"{shapes}; move their other axes last, or mask whole rows"
        )
    return kept


def as_batch(inputs: Any, labels: ArrayLike, num_classes: int) -> tuple[Any, Any]:
    arguments.require_int("num_classes", num_classes, 2)
    inputs = map_arrays(arguments.as_floats, "inputs", inputs)
    shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"inputs must be arrays that share their first axis, not shapes {shapes}")
    return inputs, as_batch_labels(labels, shapes[0][0], num_classes)


def as_batch_labels(labels: ArrayLike, count: int, num_classes: int) -> Any:
    """Integers `[N, ...]` or soft labels `[N, ..., K]`."""
    given = arguments.as_array("labels", labels)
    # Integers [N, K] are one-hot rows. A column [N, 1] is likelier a slip than a sequence.
    for_rows = given.shape[1:] in ((num_classes,), (1,))
    inner = () if for_rows else _label_shape(given)[1:]
    return as_labels(given, (count, *inner, num_classes), "(batch size, ..., num_classes)")


def map_arrays(convert: Callable[[str, Any], Any], name: str, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: convert(name, leaf), tree, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(node: Any) -> bool:
    """Tells a nested list that spells an array from a list that holds arrays."""
    return isinstance(node, list) and all(jnp.ndim(leaf) == 0 for leaf in jax.tree.leaves(node))
