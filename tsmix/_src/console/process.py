"""Settings for the whole process, which a command may make and a library must not."""

import atexit
import gc
import os
import sys

from tsmix._src.console import compilation_cache

_may_hush = False


def tune() -> None:
    """Once JAX is imported, the process is somebody else's, and nothing is changed."""
    global _may_hush
    if "jax" in sys.modules:
        return
    _may_hush = not {"TF_CPP_MIN_LOG_LEVEL", "JAX_LOGGING_LEVEL"} & set(os.environ)
    compilation_cache.turn_on()
    # Importing and tracing make millions of objects, and a traceback for each operation.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")


def start_devices(*, also_on_cpu: bool = False) -> None:
    """Lets XLA say why an accelerator did not start, and only then turns its log off.

    It raises a false alarm about the processor for each CPU program that it loads from the cache.
    """
    if not _may_hush:
        return
    import logging

    import jax

    if jax.default_backend() == "cpu" or also_on_cpu:
        jax.config.update("jax_logging_level", "CRITICAL")
        jax.config.update("jax_logging_level", None)  # which leaves XLA's level as it is
        for name in ("jax", "jaxlib"):
            logging.getLogger(name).setLevel(logging.NOTSET)
