import html
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support.files import per_class, write
from tests.support.models import rare_event, simulate
from tests.support.named import NAMES


def test_diagnose_and_its_page_keep_class_names_as_text(run):
    logits, labels = simulate(1, temperature=2, bias=1)
    columns = per_class("logit_", logits[:, ::-1], NAMES[::-1]) | {"label": np.take(NAMES, labels)}
    write(Path("reversed.csv"), columns)
    found = run("diagnose", "named.csv", "--test", "reversed.csv", "--json", "--html", "r.html")
    assert (found["verdict"], found["method"]) == ("needs_richer_calibrator", "temperature_bias")
    assert found["candidates"]["raw"]["nll"] == pytest.approx(found["nll"], rel=1e-5)
    text = run("diagnose", "named.csv")
    assert "=1+1 <b>" in text and "[red]" in text and "Use --method temperature_bias." in text

    page = Path("r.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "&lt;b&gt;" in page and not re.search("http[s:]|<script", page)
    assert all(html.escape(name) in page for name in NAMES)


def test_overlapping_classes_are_named(run):
    logits, labels = simulate(0, signal=99)
    labels = np.where(np.arange(len(labels)) % 3 | labels // 2, labels, labels ^ 1)
    write(Path("x.csv"), per_class("logit_", 9 * logits, NAMES) | {"label": np.take(NAMES, labels)})
    found = run("diagnose", "x.csv", "--json", "--html", "r.html")
    assert (
        found["overlaps"] == [list(NAMES[:2])] and f"{NAMES[0]} and {NAMES[1]}." in found["reason"]
    )
    page = Path("r.html").read_text(encoding="utf-8")
    assert "&lt;b&gt; → $x$" in page and "$x$ → &lt;b&gt;" in page


def test_the_report_says_what_to_do_and_its_commands_work(run):
    logits, labels = rare_event(0)
    sites = np.take(["<i>north</i>", "south"], np.arange(len(labels)) % 2)
    outcome = np.take(["fine", "fraud"], labels)
    write(Path("my model.csv"), {"z": logits[:, 1], "y y": outcome, "site": sites})
    flags = ["my model.csv", "--kind", "logits", "--score-columns", "z", "--label-column", "y y"]
    flags += ["--ignore-label=-1", "--positive-class", "fraud", "--by", "site"]
    found = run("diagnose", *flags, "--mode", "positive_class", "--html", "r.html", "--json")
    assert found["candidates"]["raw"]["ece"] == pytest.approx(found["event"]["ece"], abs=1e-6)
    assert all(x["miscalibrated"] for x in found["groups"].values())
    assert not any(x["miscalibrated"] for x in found["calibrated"]["groups"].values())
    for command in found["commands"]:
        applied = run(*shlex.split(command)[1:], "--json")
    assert applied["method"] == found["method"] and applied["event"]["ece"] < 0.02
    assert json.loads(Path("calibrator.json").read_text())["classes"] == ["fine", "fraud"]

    page, text = Path("r.html").read_text(encoding="utf-8"), run("diagnose", *flags)
    assert "<i>north" not in page and page.count('<tr class="marked"><td>&gt; ') == 1
    shown = html.unescape(re.sub("<[^>]*>", "", page.split("<main>")[1]))
    order = [found["summary"], "Verdict", "tsmix fit", "tsmix apply", "recall goes", "<i>north</i>"]
    for output in (shown.strip(), text):
        places = list(map(output.index, order))
        assert places == sorted(places) and places[0] == 0
