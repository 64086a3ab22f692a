"""What the stored notebooks hold. `.ci/run` executes them."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(params=[1, 2, 3])
def cells(request):
    (path,) = NOTEBOOKS.glob(f"{request.param}-*.ipynb")
    return json.loads(path.read_text("utf-8"))["cells"]


def source(cells, kind):
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == kind)


def test_it_was_run_in_order_and_holds_its_plots_and_no_warnings(cells):
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert all(x["output_type"] != "error" and x.get("name") != "stderr" for x in outputs)


def test_it_uses_the_public_interface_only(cells):
    assert not re.search(r"\._|import _|experiments", source(cells, "code"))


def test_its_links_lead_somewhere(cells):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", source(cells, "markdown")):
        assert (NOTEBOOKS / target).exists(), target
