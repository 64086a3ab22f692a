"""CutMix and d-CutMix: boxes pasted from other images, and labels by the pixels that show."""

from typing import Any

import jax
import jax.numpy as jnp

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.sharding import kernel
from tsmix._src.mixing.mixup import as_batch_labels, as_mixable, combine, draw_partners, map_arrays
from tsmix._src.mixing.simplex import Recipe

_LEAST_SIDE = 16  # of an image that is taken for channels-first


def cutmix(
    key: jax.Array,
    images: Any,
    labels: ArrayLike,
    *,
    num_classes: int,
    d: int = 1,
    alpha: jax.typing.ArrayLike = 1.0,
    per_example: bool = False,
) -> tuple[Any, jax.Array]:
    """Pastes a box from each of `d` partners into each image (Yun et al., arXiv 1905.04899).

    The partners and the weights are drawn as in `mixup`. A weight is the target for the share of
    the image that shows its partner. Boxes lie wholly inside the image, and later ones may cover
    earlier ones. The labels get exactly the shares that remain visible.

    Args:
      key: A random key.
      images: An array `[N, H, W, ...]`, or a pytree of them, which all get the same boxes.
      labels: Integers `[N]` or soft labels `[N, K]`. Those of pixels, `[N, H, W]` or
        `[N, H, W, K]`, are pasted with their pixels. Multi-hot rows are taken as in `mixup`.
      num_classes: K.
      d: Partners per image: 1 is ordinary CutMix, 0 is no mixing.
      alpha: The Dirichlet concentration of the weights; 1 is uniform.
      per_example: Draw boxes for each image, not once for the batch.

    Returns:
      The images, in their own dtype, and soft labels `[N, K]` or `[N, H, W, K]`, each sharded as
      it came. A bad label makes NaN of the soft labels that it goes into.

    Raises:
      ValueError: If the shapes do not fit, the channels seem to come first, or `d` or `alpha` is
        out of range.
      TypeError: For an array of the wrong dtype, or a `d` that is no Python integer.

    Example:
      >>> import jax, numpy as np, tsmix
      >>> images = np.uint8([np.zeros((8, 8)), np.ones((8, 8))])
      >>> x, y = tsmix.cutmix(jax.random.key(0), images, [0, 1], num_classes=2, d=3)
      >>> x.dtype.name, bool((x.mean((1, 2)) == y[:, 1]).all())
      ('uint8', True)
    """
    arguments.require_int("num_classes", num_classes, 2)
    images, shape = _as_images(images)
    labels = as_batch_labels(labels, shape[0], num_classes)
    labelled = labels.shape[:-1] if arguments.is_floating(labels) else labels.shape
    if labelled not in (shape[:1], shape):
        raise ValueError(
            f"labels must be one for each image, {shape[:1]}, or one for each pixel, {shape}, "
            f"not {labelled}"
        )
    return _cutmix(key, images, labels, Recipe.of(alpha, d, per_example), num_classes)


def _as_images(images: Any) -> tuple[Any, tuple[int, ...]]:
    """The arrays, and the `(N, H, W)` that they share."""
    images = map_arrays(arguments.as_array, "images", images)
    shapes = [leaf.shape for leaf in jax.tree.leaves(images)]
    if len({shape[:3] for shape in shapes}) != 1 or len(shapes[0]) < 3 or 0 in shapes[0][1:3]:
        raise ValueError(f"images must be [N, H, W, ...], all of one size, not shapes {shapes}")
    first = shapes[0]
    if len(first) == 4 and first[1] == 3 and min(first[2:]) >= _LEAST_SIDE:
        raise ValueError(
            f"images of shape {first} seem to have their channels first; "
            "pass images.transpose(0, 2, 3, 1)"
        )
    return images, first[:3]


@kernel(static_argnames="num_classes", like=lambda _, x, y, *__: (x, y))
def _cutmix(
    key: jax.Array, images: Any, labels: jax.Array, recipe: Recipe, num_classes: int
) -> tuple[Any, jax.Array]:
    count, height, width = jax.tree.leaves(images)[0].shape[:3]
    weight_key, partner_key, box_key = jax.random.split(key, 3)
    weights = recipe.draw_weights(weight_key, count)
    partners = draw_partners(partner_key, count, recipe.d, None)
    sources = _draw_sources(box_key, weights, height, width)
    numbers = jnp.arange(recipe.d + 1, dtype=sources.dtype)

    def paste(leaf: jax.Array) -> jax.Array:
        shown = jnp.expand_dims(sources, range(3, leaf.ndim))

        def add(pasted: jax.Array, partner: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            number, rows = partner
            return jnp.where(shown == number, leaf[rows], pasted), None

        return jax.lax.scan(add, leaf, (numbers[1:], partners), unroll=4)[0]

    targets = as_mixable(labels, num_classes)
    if targets.ndim > 2:
        targets = paste(targets)
    else:
        pixels = jax.lax.map(lambda number: (sources == number).sum((1, 2)), numbers)
        shares = pixels.T.astype(targets.dtype) / (height * width)
        targets = combine(targets, targets.__getitem__, partners, shares)
    return jax.tree.map(paste, images), validity.poison(targets, jnp.isfinite(weights).all())


def _draw_sources(key: jax.Array, weights: jax.Array, height: int, width: int) -> jax.Array:
    """`[M, H, W]`: the partner, from 1, that each pixel shows; 0 is the image itself."""
    # A box is larger than its weight by the part that later boxes can be expected to cover.
    areas = (weights / weights.cumsum(1).clip(jnp.finfo(weights.dtype).tiny))[:, 1:]
    heights = jnp.round(height * jnp.sqrt(areas)).clip(1)
    widths = jnp.round(areas * height * width / heights).clip(0, width)
    row_key, column_key = jax.random.split(key)
    rows, columns = _draw_spans(row_key, heights, height), _draw_spans(column_key, widths, width)
    numbers = jnp.arange(1, weights.shape[1], dtype=jnp.int32).reshape(1, -1, 1, 1)
    return jnp.where(rows[..., :, None] & columns[..., None, :], numbers, 0).max(1, initial=0)


def _draw_spans(key: jax.Array, lengths: jax.Array, size: int) -> jax.Array:
    """`[M, d, size]`: whether each place along one axis lies in a span of each length."""
    lengths = lengths.astype(jnp.int32)[..., None]
    starts = jax.random.randint(key, lengths.shape, 0, size - lengths + 1, jnp.int32)
    places = jnp.arange(size, dtype=jnp.int32)[None, None]
    return (starts <= places) & (places < starts + lengths)
