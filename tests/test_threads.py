import jax
import jax.numpy as jnp
import pytest

from tsmix._src.threads import map_in_threads


def test_threads_work_in_the_callers_precision_and_on_its_device():
    device = jax.devices()[-1]
    with jax.enable_x64(), jax.default_device(device):
        made = list(map_in_threads(jnp.ones, [1, 2, 3]))
    found = [(len(x), x.dtype, x.device) for x in made]
    assert found == [(size, jnp.float64, device) for size in (1, 2, 3)]


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda x: 1 / x, [1, 0, 2]))
