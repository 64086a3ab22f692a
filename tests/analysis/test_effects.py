"""What a diagnosis says beyond its verdict."""

import numpy as np
from pytest import approx
from scipy import special

import tsmix
from tests.support.models import ROWS, rare_event, simulate, tags


def test_it_shows_what_calibrating_does_to_recall_and_how_to_keep_it():
    (logits, labels), (fresh, truth) = rare_event(0), rare_event(1)
    result = tsmix.diagnose(logits, labels, test_logits=fresh, test_labels=truth)
    calibrator = tsmix.fit_calibrator(logits, labels, method=result.method)
    after = special.softmax(tsmix.apply_calibrator(calibrator, fresh), axis=1)[:, 1]
    found, flagged = result.decisions, fresh[:, 1] >= 0
    assert found["before"]["recall"] == approx(flagged[truth == 1].mean())
    assert found["before"]["precision"] == approx(truth[flagged].mean())
    assert found["after"]["recall"] == approx(np.mean(after[truth == 1] >= 0.5))
    assert found["after"]["recall"] < found["before"]["recall"] / 2
    assert np.sum(after >= found["same_share"]["threshold"] - 1e-6) == approx(flagged.sum(), abs=1)


def test_the_first_sentence_is_what_the_rows_show():
    logits = np.tile(np.log(np.float32([0.9, 0.05, 0.03, 0.02])), (ROWS, 1))
    result = tsmix.diagnose(logits, np.int32(np.arange(ROWS) % 100 >= 71))
    assert "says 90%" in result.summary and "right 71%" in result.summary


def test_it_names_the_group_that_the_calibrator_leaves_wrong(tmp_path):
    logits, labels = simulate(0, temperature=2)
    groups = np.where(np.arange(ROWS) < 300, "<night>", "day")
    logits[:300] *= 5
    result = tsmix.diagnose(logits, labels, groups=groups)
    assert result.after["groups"]["<night>"]["miscalibrated"] and "<night>" in result.reason
    tsmix.save_report(tmp_path / "r.html", result)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "<night>" not in page and 'class="miscalibrated"' in page and "fit_calibrator" in page


def test_several_labels_get_a_verdict():
    shared = tsmix.diagnose(*tags(0, slopes=0.4)[:2], multilabel=True)
    assert shared.verdict == "temperature_suffices"
    assert float(shared.fit.temperature) == approx(2.5, rel=0.1)
    own = tsmix.diagnose(*tags(0, biases=np.array([0, 0, 2, 0, 1, -1]))[:2], multilabel=True)
    assert (own.verdict, own.method) == ("needs_richer_calibrator", "vector")
    assert own.after["labels"]["5"]["ece"] < own.before["labels"]["5"]["ece"] / 3
    assert own.candidates["raw"].ece == approx(own.before["ece"], abs=1e-5)
