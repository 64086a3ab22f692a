"""Every stored example, and logits that are hard on it. Nothing is fitted here."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support import reference

FIXTURES = Path(__file__).parents[1] / "fixtures"
DOCUMENTS = {
    f"{path.parent.name[-1]}-{path.stem}": json.loads(path.read_text())
    for path in sorted(FIXTURES.glob("calibrators-format-*/*.json"))
    if path.stem != "expected"
}


def blend(shares):
    document = {key: DOCUMENTS["2-auto"][key] for key in HEAD} | {"smoothing": 0.01, "clip": 1e-9}
    for member, share in shares.items():
        document[f"{member}.share"] = share
        for name in member.split("+"):
            own = DOCUMENTS.get(f"2-{name}", DOCUMENTS["2-any-classes"])
            document |= {f"{member}.{name}.{key}": x for key, x in own.items() if key not in HEAD}
    return document


HEAD = "format", "method", "num_classes", "status", "dtype"
DOCUMENTS["clipped-blend"] = blend({"temperature": 0.3, "curve+overlap": 0.5, "isotonic": 0.2})
DOCUMENTS["blend"] = blend({"temperature": 0.4, "vector+histogram": 0.6})
del DOCUMENTS["blend"]["clip"]
# Of so many classes, the map is scattered and not multiplied.
DOCUMENTS["wide-overlap"] = DOCUMENTS["2-overlap"] | {
    "num_classes": 130,
    "partners": [[(x + 1) % 130, 0] for x in range(130)],
    "shares": [[0.2, 0.1]] * 130,
    "spread": [0.01] * 130,
}
DOCUMENTS["options"] = DOCUMENTS["2-overlap"] | {"format": 3, "absent_options": 1}
DOCUMENTS["named"] = DOCUMENTS["2-vector"] | {"format": 3, "classes": list("abcd"), "mask_gap": 1e3}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrators")
    for name, document in DOCUMENTS.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder


@pytest.fixture(scope="session", params=DOCUMENTS)
def case(request, folder):
    """A file; good logits, and then three bad rows; and what `apply_calibrator` makes of them."""
    document, path = DOCUMENTS[request.param], folder / f"{request.param}.json"
    size = document["num_classes"] or 4
    logits = reference.predictions(1, classes=size)[0]
    logits[:20, 1], logits[20, 1:], logits[21, 0] = -np.inf, -np.inf, -1e30
    logits[22:40] *= 30
    logits[-3, 0], logits[-2, 1], logits[-1] = np.nan, np.inf, -np.inf
    expected = np.asarray(tsmix.apply_calibrator(tsmix.load_calibrator(path), logits))

    def check(found, rows=slice(None)):
        assert_allclose(found, expected[rows], rtol=1e-5, atol=1e-5)
        assert_allclose(reference.softmax(found), reference.softmax(expected[rows]), atol=1e-5)

    return SimpleNamespace(
        path=path, document=document, logits=logits, expected=expected, check=check
    )
