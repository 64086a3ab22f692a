"""Checks images and labels from a file before anything is prepared from them."""

import dataclasses

import numpy as np

from tsmix._src.data.layouts import Split, Splits


def checked_splits(splits: Splits, num_classes: int | None) -> Splits:
    """Uint8 images `[N, H, W, C]`, int32 labels `[N]` and class names, or a `ValueError`."""
    train, test = (
        dataclasses.replace(split, images=_images(split), labels=_labels(split)) for split in splits
    )
    for split in (train, test):
        if len(split.images) != len(split.labels):
            raise ValueError(
                f"{split.path} has {len(split.labels)} labels for {len(split.images)} images"
            )
    if train.images.shape[1:] != test.images.shape[1:]:
        raise ValueError(
            f"{test.path} has images of shape {test.images.shape[1:]}, "
            f"but the training images have {train.images.shape[1:]}"
        )
    names = _class_names(train, test, num_classes)

    def finish(split: Split) -> Split:
        bad = np.flatnonzero((split.labels < 0) | (split.labels >= len(names)))
        if bad.size:
            raise ValueError(
                f"{split.path} has label {split.labels[bad[0]]:g} in row {bad[0]}, "
                f"but there are {len(names)} classes, 0 to {len(names) - 1}"
            )
        return dataclasses.replace(split, labels=split.labels.astype(np.int32), class_names=names)

    return finish(train), finish(test)


def _images(split: Split) -> np.ndarray:
    images = split.images[..., None] if split.images.ndim == 3 else split.images
    if images.ndim != 4 or images.shape[-1] not in (1, 3, 4) or images.size == 0:
        raise ValueError(
            f"{split.path} has images of shape {split.images.shape}; they must be [N, H, W] or "
            "[N, H, W, C] with 1, 3 or 4 channels last, and not empty"
        )
    if images.dtype.kind in "iu" and images.min() >= 0 and images.max() <= 255:
        return images.astype(np.uint8, copy=False)
    raise ValueError(f"{split.path} has {images.dtype} images; store them as uint8, 0 to 255")


def _labels(split: Split) -> np.ndarray:
    labels = split.labels[:, 0] if split.labels.shape[1:] == (1,) else split.labels
    if labels.ndim != 1 or labels.dtype.kind not in "biuf":
        raise ValueError(
            f"{split.path} has {labels.dtype} labels of shape {labels.shape}; "
            "they must be one class number per image"
        )
    labels = labels.astype(np.float64)
    bad = np.flatnonzero(~np.isfinite(labels) | (labels != np.round(labels)))
    if bad.size:
        raise ValueError(
            f"{split.path} has label {labels[bad[0]]} in row {bad[0]}, which is not a whole number"
        )
    return labels


def _class_names(train: Split, test: Split, num_classes: int | None) -> tuple[str, ...]:
    if train.class_names and test.class_names and train.class_names != test.class_names:
        raise ValueError(f"{train.path} and {test.path} have different class_names")
    names = train.class_names or test.class_names
    if names is None and num_classes is None:
        num_classes = int(train.labels.max()) + 1
        if num_classes > 2 * len(np.unique(train.labels)):
            raise ValueError(
                f"{train.path} has label {num_classes - 1} in row {train.labels.argmax()}, but "
                "most smaller labels never occur; number the classes from 0, or add class_names"
            )
    names = names or tuple(map(str, range(num_classes or 0)))
    if len(names) < 2:
        raise ValueError(f"{train.path} has fewer than two classes")
    return names
