"""Hides TFDS's advice, which is meant for the authors of builders."""

import contextlib
import logging
from collections.abc import Iterator

from absl.logging import get_absl_logger


@contextlib.contextmanager
def without_advice() -> Iterator[None]:
    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    get_absl_logger().addFilter(is_error)
    try:
        yield
    finally:
        get_absl_logger().removeFilter(is_error)
