"""Work in float64, which a TPU lacks and most GPUs do slowly."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """For arrays on the host. It stays on the accelerator only if JAX was given no CPU."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        cpu = None
    with jax.enable_x64(), jax.default_device(cpu):
        yield
