import json
from pathlib import Path

import chex
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support import reference
from tests.support.calibrators import biased
from tsmix import fit_calibrator

FIXTURES = Path(__file__).parent.parent / "fixtures"
STORED = sorted(x for x in FIXTURES.glob("calibrators-format-*/*.json") if x.stem != "expected")


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_format_opens_predicts_as_it_did_and_is_saved_again_whole(path, tmp_path):
    recorded = json.loads(path.with_stem("expected").read_text())
    calibrator = tsmix.load_calibrator(path)
    assert_allclose(
        reference.softmax(tsmix.apply_calibrator(calibrator, recorded["logits"])),
        recorded[path.stem],
        atol=1e-5,
    )
    tsmix.save_calibrator(tmp_path / "c.json", calibrator)
    chex.assert_trees_all_equal(tsmix.load_calibrator(tmp_path / "c.json"), calibrator)


def test_every_method_has_a_stored_example():
    assert {path.stem for path in STORED} >= set(tsmix.CALIBRATORS)


def test_a_temperature_fit_is_saved_for_any_number_of_classes(tmp_path):
    logits, labels = biased(0)
    tsmix.save_calibrator(tmp_path / "c.json", tsmix.fit_temperature(logits, labels))
    calibrator = tsmix.load_calibrator(tmp_path / "c.json")
    expected = logits[:, :3] / reference.temperature(logits, labels)
    assert_allclose(tsmix.apply_calibrator(calibrator, logits[:, :3]), expected, rtol=1e-5)


def test_a_stored_calibrator_knows_its_classes():
    calibrator = tsmix.load_calibrator(FIXTURES / "calibrators-format-3" / "auto.json")
    assert calibrator.classes == ("cat", "dog", "emu")
    assert (calibrator.positive_class, calibrator.unseen) == (1, (2,))
    assert {"level", "mask_gap"} <= calibrator.params.keys()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("1/temperature", {"format": 4}, "format 4.*upgrade tsmix"),
        ("1/temperature", {"format": None}, "no format version"),
        ("1/temperature", {"method": "platt"}, "method must be one of"),
        ("1/temperature", {"temperature": -1}, "temperature holds an impossible value"),
        ("1/temperature", {"temperature": "1"}, "temperature must hold real numbers"),
        ("1/temperature", {"temperature": [1, 2]}, "temperature must have the shape"),
        ("1/temperature", {"method": "vector"}, "unit is missing"),
        ("1/temperature", {"method": "curve"}, "unit is missing"),
        ("1/temperature", {"method": "auto"}, "no member"),
        ("1/temperature", {"classes": ["a"]}, "classes must name each class once"),
        ("1/temperature", {"clip": 1}, "clip holds an impossible value"),
        ("1/isotonic", {"format": 2}, "unit is missing"),
        ("2/vector", {"num_classes": None}, "num_classes must be"),
        ("2/curve", {"slopes": [-1] * 10}, "slopes holds an impossible value"),
        ("2/overlap", {"partners": [[4]] * 4, "shares": [[0]] * 4}, "partners holds an impossible"),
        (
            "2/overlap",
            {"partners": [[0]] * 4, "shares": [[0, 0]] * 4},
            "shares must have the shape",
        ),
        ("3/auto", {"unseen": [3]}, "must be numbers of its classes"),
        ("3/auto", {"positive_class": "dog"}, "must be numbers of its classes"),
        ("2/auto", {"auto.share": 0.5}, "a member must be one of"),
        ("2/auto", {"histogram.share": 0.5}, "histogram.histogram.values is missing"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, name, change, message):
    document = json.loads((FIXTURES / f"calibrators-format-{name}.json").read_text())
    (tmp_path / "c.json").write_text(json.dumps(document | change))
    with pytest.raises(ValueError, match=rf"c\.json.*{message}"):
        tsmix.load_calibrator(tmp_path / "c.json")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "c.json").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*c\.json"):
        tsmix.save_calibrator(tmp_path / "c.json", fit_calibrator(*biased(0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
