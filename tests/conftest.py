import gc
import os
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib
import pytest

jax.config.update("jax_num_cpu_devices", 8)
matplotlib.use("Agg")

# Most of the time here goes to tracing and compiling, in the commands' processes too.
QUICK_CODE = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK_CODE += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_CODE)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    # xdist would leave the files with the fewest tests to the end, and those are the longest.
    # In their own order the doctests come last, which keeps every worker busy.
    config.option.loadscopereorder = False
    if config.option.markexpr != "accelerator":  # the other tests count on eight CPU devices
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # commands share the GPU


@pytest.fixture(scope="module", autouse=True)
def room_to_compile():
    """Each compiled kernel takes a few of the 65,530 memory maps that Linux allows a process."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def shared_data():
    """Real data that may not be redistributed, so a clone does not have it."""
    folder = Path(os.environ.get("TSMIX_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data is absent; TSMIX_TEST_DATA names its folder")
    return folder


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(scope="session")
def command_environment(tmp_path_factory):
    """Commands share one compilation cache, which is most of their time."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    return os.environ | {
        "PYTHONPATH": str(ROOT),
        "PYTHONUTF8": "1",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**31),  # which makes JAX lock it
        "OPENBLAS_NUM_THREADS": "1",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TF_CPP_MIN_LOG_LEVEL": "3",  # loading from that cache is chatty
    }


@pytest.fixture(scope="session")
def python(command_environment):
    def run(*arguments, environment=None, **options):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=command_environment | (environment or {}),
            capture_output=True,
            encoding="utf-8",
            timeout=600,
            **options,
        )

    return run
