"""The benchmark's own plumbing. Tests time nothing."""

import sys

import numpy as np
import pytest

from experiments._speed.first_calls import Bench, Job
from experiments._speed.timing import Timing, answering, compared, run_python
from tests.support import reference

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs the module resource")


def test_real_logits_serve_their_number_of_classes_and_ratios_are_ours_over_the_peers(tmp_path):
    logits, labels = reference.predictions(0, rows=30, classes=3)
    np.savez(tmp_path / "real.npz", logits=logits, labels=labels)
    bench = Bench([tmp_path / "real.npz"], repeats=1)
    with np.load(bench.write(60, 3)) as written:
        assert reference.nll(**written) == pytest.approx(reference.nll(logits, labels), rel=1e-5)
        assert len(written["labels"]) == 60 and (written["labels"][:30] != labels).any()
    peer, ours = (Job(f"job {x}", ["-c", f"print({x})"], times_itself=True) for x in (4, 1))
    (line,) = bench.versus(40, 5, peer, ours)
    assert line[:5] == ["job 1, 40 x 5 (simulated)", "job 4", "1.00", "4.00", "0.25"]


def test_a_process_has_its_own_peak_and_its_own_checkout(tmp_path):
    (tmp_path / "tsmix.py").write_text("print('another')")
    run = run_python(["-m", "tsmix"], checkout=tmp_path)
    assert run.last_line == "another" and run.gigabytes < 0.1
    with pytest.raises(OSError, match="ZeroDivisionError"):
        run_python(["-c", "1 / 0"])


def test_another_checkout_keeps_its_state_from_turn_to_turn(tmp_path):
    (tmp_path / "tsmix.py").write_text("print(); [(input(), print(x)) for x in (7, 8)]; input()")
    with answering(["-u", "-m", "tsmix"], tmp_path) as ask:
        assert (ask(), ask()) == (7, 8)
        with pytest.raises(OSError, match="failed"):
            ask()


def test_a_race_gives_times_over_ours_and_fails_if_the_answers_differ():
    timings = {"tsmix": Timing(9, 2, 0.5), "peer": Timing(7, 3, (0.501, "its gradient"))}
    _, peer = compared("a loss", timings, abs_tol=0.01)
    assert peer == ["peer", "7.00", "3.0000", "1.50", "0.50100"]
    with pytest.raises(FloatingPointError, match="the answers of a loss differ"):
        compared("a loss", timings, abs_tol=1e-4)
