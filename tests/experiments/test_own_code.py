"""A user's method and model, as the manual shows them."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from experiments import gaussian
from experiments._study import features, own_code, problems, recipes, runs
from tsmix import training

PAGE = (Path(__file__).parents[2] / "docs" / "studies.md").read_text("utf-8")
EXAMPLE, NNX_EXAMPLE = re.findall(r"(?s)```python\n(.*?)```", PAGE)
FLAGS = shlex.split(re.search(r"experiments.gaussian (.*my_file.*)", PAGE)[1])
COMMAND = [gaussian, *FLAGS, "--seeds", 1, "--epochs", 3, "--out", "out"]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module in the working folder, and forgets the old one, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        own_code.load_model.cache_clear()
        for name in ("my_file", "my_helper"):
            sys.modules.pop(name, None)

    def write(text, name="my_file"):
        (tmp_path / f"{name}.py").write_text(text)
        forget()

    yield write
    forget()


def rows():
    return json.loads(Path("out/results.json").read_text())["rows"]


def test_the_example_is_trained_and_only_a_change_in_what_it_computes_is_refused(write, call):
    write("GAMMA = 2", "my_helper")
    source = "from my_helper import GAMMA\n" + EXAMPLE.replace("** 2", "** GAMMA")
    write(source)
    run = call(*COMMAND)
    assert "my_file:FOCAL + TS" in run.stdout and "model my_file:net" in " ".join(
        run.stdout.split()
    )
    own = [row for row in rows() if row["method"] == "my_file:FOCAL"]
    assert len(own) == 4 and all(row["accuracy"] > 0.7 for row in own)

    write(f"# a remark\n{source}\nOTHER = Objective()")
    assert "of which 2 are finished" in call(*COMMAND).stderr

    write("GAMMA = 3", "my_helper")
    before, run = rows(), call(*COMMAND, "--seeds", 2)
    assert run.returncode == 2 and "other code under the name my_file:FOCAL" in run.stderr
    assert rows() == before
    (stale,) = Path().glob(re.search(r"delete (\S+)", run.stderr)[1])
    shutil.rmtree(stale)
    assert "of which 1 are finished" in call(*COMMAND).stderr and own[0] not in rows()

    write(source.replace("nn.gelu", "nn.relu"))  # the same weights would fit it
    assert "other code under the name my_file:net" in call(*COMMAND).stderr


def test_an_nnx_model_is_trained_from_each_seeds_own_weights_and_held_to_its_code(write, call):
    write(NNX_EXAMPLE)
    command = [*COMMAND, "--model", "my_file:nnx_net", "--methods", "early-stopping"]
    assert call(*command).returncode == 0
    assert all(row["accuracy"] > 0.7 for row in rows() if row["method"] == "early-stopping")

    setting = {"model": "my_file:nnx_net"}, problems.gaussian_problem(0.1, 0), optax.identity()
    states = [recipes.first_state(jax.random.key(seed), *setting) for seed in (0, 0, 1)]
    first, again, other = (x.variables["params"]["layers"][1]["kernel"] for x in states)
    assert (first == again).all() and (first != other).any()

    run, problem = Path("out/runs/mu0.1-early-stopping-seed0"), setting[1]
    model, saved = recipes.build_model(*setting[:2]), training.load_variables(run / "weights")
    hidden = features.last_hidden_layer(model, saved, problem.test[0])
    head, logits = saved["params"]["layers"]["5"], np.load(run / "test-standard.npz")["logits"]
    np.testing.assert_allclose(hidden @ head["kernel"] + head["bias"], logits, atol=1e-4)

    write(f"# a remark\n{NNX_EXAMPLE}")
    assert "of which 1 are finished" in call(*command).stderr
    for old, new in (("0.1", "0.2"), ("classes, rngs", "classes, bias_init=ones, rngs")):
        write("from jax.nn.initializers import ones\n" + NNX_EXAMPLE.replace(old, new))
        assert "other code under the name my_file:nnx_net" in call(*command).stderr


def test_an_unfinished_run_is_held_to_its_code_once_it_has_a_checkpoint(write, call, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(runs, "_point", stop)
    command = [*COMMAND, "--methods", "my_file:FOCAL"]
    for change, seconds, code in (("128", 1000, 130), ("64", 0, 130), ("32", 0, 2)):
        write(EXAMPLE.replace("128", change))
        assert call(*command, "--checkpoint-seconds", seconds).returncode == code


def test_after_an_upgrade_the_modules_text_decides():
    old = {"f:X": {"program": "1", "source": "a", "versions": "old"}}
    new = {"program": "2", "source": "a", "versions": "new"}
    with pytest.warns(UserWarning, match="could not be compared"):
        assert own_code.first_changed(old, {"f:X": new}) is None
    assert own_code.first_changed(old, {"f:X": new | {"source": "b"}}) == "f:X"


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("", "", "--methods no_file:X", "No module named 'no_file' in"),
        ("", "", "--methods my_file:focal", "is a function, not a tsmix.training.Objective"),
        ("", "", "--methods my_file:LOCAL", "has no attribute 'LOCAL'"),
        ("", "", "--model my_file:FOCAL", "must be a function from the number of classes"),
        ("", "", "--precision bfloat16", "set the dtype in the model"),
        ("import jax\n", "import jax, absent\n", "", r"\(my_file.py, line 2\): ModuleNotFound"),
        ("import jax\n", "import\n", "", r"SyntaxError: .*my_file.py, line 2"),
        ("** 2", "** gamma", "", r"my_file:FOCAL \(my_file.py, line 9\): NameError"),
        (".sum(-1)", ".sum()", "", "one loss a row"),
        ("Dense(num_classes)", "Dense(7)", "", r"logits of shape \(500, 2\)"),
        ("nn.Sequential(layers)", "layers", "", "returned a list, not a Flax module"),
    ],
)
def test_a_fault_is_one_line_before_anything_is_written(write, call, old, new, flags, message):
    write(EXAMPLE.replace(old, new))
    run = call(*COMMAND, *flags.split())
    (line,) = run.stderr.splitlines()
    assert run.returncode == 2 and re.search(message, line) and not Path("out").exists()
