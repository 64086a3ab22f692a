import jax
import pytest


@pytest.fixture(autouse=True)
def strict_ranks():
    """For all of them, since the setting is part of what a function is compiled for."""
    with jax.numpy_rank_promotion("raise"):
        yield
