"""Small files stay small in memory, and wide ones take time in proportion."""

import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tsmix
from tests.support.files import encode, halving, load, per_class, read, write

N, LONG = 20_000, "long" * 250_000
RANDOM = np.random.default_rng(0)
SCORES = {"logit": RANDOM.normal(size=N), "label": RANDOM.integers(2, size=N)}


@pytest.fixture
def small_memory():
    """A copy of the long text for each row would take gigabytes."""
    default = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default)
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    pa.set_memory_pool(default)
    assert peak + pool.max_memory() < 200e6


POOLS = []  # a pool must outlive what it allocated


def shared(texts):
    return pa.DictionaryArray.from_arrays(pa.array(np.arange(N) % len(texts)), pa.array(texts))


@pytest.mark.parametrize("store_schema", [True, False])
@pytest.mark.parametrize("name", ["note", "site", "patient_id", "label"])
def test_a_long_text_that_rows_share_is_held_once(name, store_schema, small_memory, tmp_path):
    table = pa.table(SCORES | {name: shared(["1", LONG])})
    options = {"dictionary_pagesize_limit": 2**30, "store_schema": store_schema}
    pq.write_table(table, tmp_path / "x", row_group_size=N // 2, **options)
    if name == "label":
        with pytest.raises(ValueError, match=r"row 2 .* has the label 'longlong"):
            read(tmp_path / "x")
    else:
        found = tsmix.load_predictions(tmp_path / "x", by=name)
        assert found["groups"][:3].tolist() == ["1", LONG, "1"]
    tsmix.rewrite_predictions(halving(), tmp_path / "x", tmp_path / "out")
    assert pq.read_table(tmp_path / "out", read_dictionary=[name])[name][-1].as_py() == LONG


def test_a_long_text_inside_lists_is_refused(small_memory, tmp_path):
    lists = pa.ListArray.from_arrays(np.arange(N + 1), shared([LONG]))
    table = pa.table(SCORES | {"tags": lists})
    pq.write_table(table, tmp_path / "x", dictionary_pagesize_limit=2**30)
    with pytest.raises(ValueError, match="the limit"):
        read(tmp_path / "x")


def test_one_long_cell_does_not_widen_the_others(small_memory, tmp_path):
    texts = ["x" * 20_000, *map(str, np.arange(1, N) % 5)]
    path = write(tmp_path / "x.csv", SCORES | {"site": texts, "id": texts})
    found = tsmix.load_predictions(path, by="site", case_column="none")
    assert found["groups"].tolist() == found["ids"].tolist() == texts


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_time_is_linear_in_the_columns(suffix, tmp_path):
    def seconds(size):
        names = [f"c{size}x{index}y" for index in range(size)]
        columns = per_class("logit_", RANDOM.normal(size=(3, size)), names) | {"label": names[:3]}
        content, start = encode(suffix, columns), time.process_time()
        assert load(tmp_path, content).classes == tuple(names)
        return time.process_time() - start

    seconds(10)
    assert seconds(12_000) < 16 * seconds(1500)
