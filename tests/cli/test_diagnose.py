import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support.files import per_class, write
from tests.support.models import simulate
from tests.support.named import NAMES


def test_diagnose_and_its_page_keep_class_names_as_text(run):
    logits, labels = simulate(1, temperature=2, bias=1)
    columns = per_class("logit_", logits[:, ::-1], NAMES[::-1]) | {"label": np.take(NAMES, labels)}
    write(Path("reversed.csv"), columns)
    found = run("diagnose", "named.csv", "--test", "reversed.csv", "--json", "--html", "r.html")
    assert (found["verdict"], found["method"]) == ("needs_richer_calibrator", "temperature_bias")
    assert found["candidates"]["raw"]["nll"] == pytest.approx(found["nll"], rel=1e-5)
    text = run("diagnose", "named.csv")
    assert "=1+1 <b>" in text and "[red]" in text and text.endswith("--method temperature_bias.")

    page = Path("r.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "&lt;b&gt;" in page and not re.search("http[s:]|<script", page)
    drawn = base64.b64decode(re.findall('base64,([^"]+)', page)[1])
    texts = "".join(ElementTree.fromstring(drawn).itertext())
    assert all(name in texts for name in NAMES)


def test_overlapping_classes_are_named(run):
    logits, labels = simulate(0, signal=99)
    labels = np.where(np.arange(len(labels)) % 3 | labels // 2, labels, labels ^ 1)
    write(Path("x.csv"), per_class("logit_", 9 * logits, NAMES) | {"label": np.take(NAMES, labels)})
    found = run("diagnose", "x.csv", "--json")
    assert (
        found["overlaps"] == [list(NAMES[:2])] and f"{NAMES[0]} and {NAMES[1]}." in found["reason"]
    )
