"""What runs on the host compiles nothing, and does not even import JAX."""

import pytest

SETUP = """
import sys, numpy as np, tsmix
random = np.random.default_rng(0)
logits = 3 * random.normal(size=(400, 3))
labels = np.argmax(logits / 2 + random.gumbel(size=logits.shape), axis=1)
"""


def run(python, script, **options):
    done = python("-c", SETUP + script, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_fits_metrics_and_analyses_import_no_jax(python, tmp_path):
    script = """
for method in tsmix.CALIBRATORS:
    tsmix.save_calibrator("c.json", tsmix.fit_calibrator(logits, labels, method=method))
    tsmix.evaluate(tsmix.apply_calibrator(tsmix.load_calibrator("c.json"), logits), labels)
tsmix.fit_calibrator(logits, np.eye(3)[labels], multilabel=True)
tsmix.fit_temperature(logits, labels), tsmix.try_calibrator(logits, labels)
tsmix.audit(logits, labels), tsmix.compare(logits, 2 * logits, labels)
tsmix.save_report("report.html", tsmix.diagnose(logits, labels))
print("jax" in sys.modules)
"""
    assert run(python, script, cwd=tmp_path).split() == ["False"]


def test_a_calibrator_made_before_jax_was_imported_is_a_pytree(python):
    script = """
calibrator = tsmix.fit_calibrator(logits, labels, method="vector")
import jax
traced = jax.jit(tsmix.apply_calibrator)(calibrator, logits)
print(np.allclose(traced, tsmix.apply_calibrator(calibrator, logits), atol=1e-4))
"""
    assert run(python, script).split() == ["True"]


@pytest.mark.skipif("sys.platform != 'linux'")
def test_a_process_that_fits_many_shapes_keeps_its_maps_level(python):
    script = """
import jax
def maps_after(counts):
    for count in counts:
        calibrator = tsmix.fit_calibrator(logits[:count], labels[:count], method="vector")
        tsmix.apply_calibrator(calibrator, logits[:count])
    tsmix.fit_calibrator(logits[:count], labels[:count])
    return open("/proc/self/maps").read().count("\\n")
print(maps_after([100]), maps_after(range(101, 300)))
"""
    first, last = map(int, run(python, script).split())
    assert last < first + 20


def test_a_loss_imports_only_what_it_needs(python):
    script = """
tsmix.mixup_loss
print(*{x.split(".")[2] for x in sys.modules if x.startswith("tsmix._src.")}, "rich" in sys.modules)
"""
    assert sorted(run(python, script).split()) == ["False", "core", "mixing"]
