import json
import threading

import jax.numpy as jnp
import numpy as np
import pytest

from tsmix import storage


def test_an_error_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), storage.replacing(path) as file:
        file.write(b"new")
        raise ZeroDivisionError
    with pytest.raises(TypeError):
        storage.write_json(path, {"a": object()})
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


def test_a_link_and_the_permissions_stay(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    storage.write_json(link, 1)
    assert link.is_symlink() and path.read_text() == "1\n" and path.stat().st_mode & 0o777 == 0o600


def test_a_failed_write_names_the_file_not_its_temporary(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        storage.write_json(tmp_path / "missing" / "file", 1)
    assert caught.value.filename == str(tmp_path / "missing" / "file")


def test_arrays_come_back_as_lists_and_nan_as_none(tmp_path):
    values = np.float32(0.5), np.int64(3), jnp.array([[1.0, np.nan]]), -np.inf, "μ"
    storage.write_json(tmp_path / "file", {"format": 2, "values": values})
    found = storage.read_json(str(tmp_path / "file"), newest=2)
    assert found == {"format": 2, "values": [0.5, 3, [[1.0, None]], None, "μ"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 1', "is not a plan: it is not valid JSON"),
        *((json.dumps(x), "no format") for x in ([1], {}, {"format": True}, {"format": 0})),
        ('{"format": 3}', "has format 3, and .* up to 2"),
    ],
)
def test_another_file_is_refused(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=cause):
        storage.read_json(tmp_path / "file", newest=2, what="a plan")


def test_a_second_writer_is_refused_or_waits(tmp_path):
    folder, order = str(tmp_path / "new" / "run"), []

    def wait():
        with storage.locked(folder, wait=True):
            order.append("second")

    with storage.locked(folder):
        with pytest.raises(BlockingIOError, match="in use"), storage.locked(folder):
            pass
        (thread := threading.Thread(target=wait)).start()
        thread.join(0.2)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_it_loads_no_jax(python):
    run = python("-c", "import sys, tsmix.storage; assert 'jax' not in sys.modules")
    assert run.returncode == 0, run.stderr
