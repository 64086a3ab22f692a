import re
import shlex
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from tests.support.pages import run_page
from tsmix._src.cli.main import main

ROOT = Path(__file__).parents[2]


def test_the_serving_page(tmp_path, monkeypatch):
    torch, *_ = map(pytest.importorskip, ("torch", "ndonnx", "onnxruntime"))
    page = (ROOT / "docs" / "serving.md").read_text("utf-8")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    monkeypatch.chdir(tmp_path)
    for arguments in re.findall(r"(?m)^tsmix (.*)", page):
        assert main(shlex.split(arguments)) == 0
    names = run_page("serving")
    assert_allclose(names["backwards"][:, ::-1], names["calibrated"])
    assert_allclose(names["from_onnx"], names["calibrated"], atol=1e-5)
    assert abs(names["calibrated"] - names["logits"]).max() > 1
    inputs = torch.randn(3, 16)
    torch.testing.assert_close(names["program"].module()(inputs), names["model"](inputs))
