"""Finds a user's method or model by MODULE:NAME, and tells one version of it from another."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import tsmix
from experiments._study import folder
from experiments._study.problems import Problem
from experiments._study.settings import Config, file_name, is_reference
from tsmix import training
from tsmix._src.console.command import note

# Under each MODULE:NAME, the digests of its `program` and its `source`, and the `versions` in use.
Fingerprints = dict[str, dict[str, str]]
Module = nn.Module | nnx.Module
Batches = Sequence[tuple[int, tuple[int, ...]]]  # numbers of classes, and shapes of inputs


def load_objective(reference: str) -> training.Objective:
    found = _load(reference)
    if not isinstance(found, training.Objective):
        raise ValueError(
            f"{reference} is a {type(found).__name__}, not a tsmix.training.Objective; "
            "make one with Objective(transform=..., loss=...)"
        )
    return found


@functools.cache  # one object, so that runs share their compiled step
def load_model(reference: str, num_classes: int, input_shape: tuple[int, ...]) -> Module:
    model = new_model(reference, num_classes, input_shape, jax.random.key(0))
    if isinstance(model, nnx.Module) and "rngs" not in _parameters(_load(reference)):
        note(f"{reference} takes no rngs, so the seeds do not change its first weights.")
    return model


def new_model(
    reference: str, num_classes: int, input_shape: tuple[int, ...], key: jax.Array
) -> Module:
    """An NNX module draws its weights as it is built, so it may ask for a key and a row's shape."""
    build = _load(reference)
    if not callable(build) or isinstance(build, Module):
        raise ValueError(
            f"{reference} must be a function from the number of classes to a Flax module, "
            f"not a {type(build).__name__}"
        )
    offered = {"input_shape": input_shape, "rngs": nnx.Rngs(key)}
    with _blamed_on(reference):
        model = build(num_classes, **{x: offered[x] for x in _parameters(build) if x in offered})
    if not isinstance(model, Module):
        raise ValueError(f"{reference} returned a {type(model).__name__}, not a Flax module")
    return model


def _parameters(build: Any) -> Mapping[str, Any]:
    """NNX's metaclass hides the signature of a class."""
    function = build.__init__ if isinstance(build, type) else build  # type: ignore[misc]
    return inspect.signature(function).parameters


def _load(reference: str) -> Any:
    module = _module(reference)
    with _blamed_on(reference):
        return operator.attrgetter(reference.partition(":")[2])(module)


def _module(reference: str) -> Any:
    name = reference.partition(":")[0].removesuffix(".py")
    if str(Path.cwd()) not in sys.path:  # python -m puts it there, but not with -P
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    with _blamed_on(reference):
        return importlib.import_module(name)


@contextlib.contextmanager
def _blamed_on(reference: str) -> Iterator[None]:
    """Any fault of the user's code becomes one line, with its place in their module."""
    try:
        yield
    except Exception as error:
        module = reference.partition(":")[0].removesuffix(".py")
        places = [
            f" ({Path(frame.f_code.co_filename).name}, line {line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") == module
        ]
        cause = f"{type(error).__name__}: " + str(error).partition("\n")[0]
        if isinstance(error, ModuleNotFoundError) and not places:
            cause += f" in {Path.cwd()} or among the installed packages"
        raise ValueError(f"{reference}{''.join(places[-1:])}: {cause}") from error


def fingerprints(config: Config, problems: Iterable[Problem]) -> Fingerprints:
    """Traces the user's code, so a fault in it shows before anything is trained."""
    programs: dict[str, Callable[..., Any]] = {}
    for name in filter(is_reference, config["methods"]):
        programs[name] = functools.partial(_objective_program, load_objective(name))
    model = config["model"]
    if not (programs or is_reference(model)):
        return {}
    batches = {(x.num_classes, (config["batch_size"], *x.train[0].shape[1:])) for x in problems}
    if is_reference(model):
        by_batch = {(k, x): _model_program(load_model(model, k, x[1:]), k) for k, x in batches}
        programs[model] = lambda k, key, inputs: by_batch[k, inputs.shape](key, inputs)
    return {name: _fingerprint(name, x, sorted(batches)) for name, x in programs.items()}


def _objective_program(
    objective: training.Objective, num_classes: int, key: jax.Array, inputs: jax.Array
) -> Any:
    labels = jax.random.uniform(key, (len(inputs), num_classes))
    if objective.transform is not None:
        inputs, labels = objective.transform(key, inputs, labels)
    logits = jax.random.normal(key, labels.shape)
    losses, pull_back = jax.vjp(lambda x: objective.loss(x, labels), logits)
    if jnp.shape(losses) != labels.shape[:-1]:
        raise ValueError(
            f"the loss must return one loss a row, of shape {labels.shape[:-1]}, not "
            f"{jnp.shape(losses)}; sum over the classes, but not over the rows"
        )
    return inputs, losses, pull_back(losses)


def _model_program(model: Module, num_classes: int) -> Callable[..., Any]:
    def initialize(key: jax.Array, inputs: Any) -> dict[str, Any]:
        return training.init_state(key, model, optax.identity(), inputs).variables

    if isinstance(model, nn.Module):
        return lambda key, inputs: _passes(model, num_classes, initialize(key, inputs), key, inputs)

    def outline(weights: jax.Array) -> np.ndarray:
        """Drawn weights would be too long a text, and their last bits depend on the machine."""
        size = float(f"{np.abs(np.asarray(weights, np.float64)).mean():.2g}")
        return np.broadcast_to(np.asarray(size, weights.dtype), weights.shape)

    outlines = jax.tree.map(outline, initialize(jax.random.key(0), None))
    return functools.partial(_passes, model, num_classes, outlines)


def _passes(
    model: Module, num_classes: int, variables: dict[str, Any], key: jax.Array, inputs: jax.Array
) -> Any:
    def apply(mode: Any, params: Any) -> Any:
        forward = training.ForwardPass(mode, key)
        return training.as_apply_fn(model)(variables | {"params": params}, inputs, forward)

    train = functools.partial(apply, "train")
    logits, pull_back, updates = jax.vjp(train, variables["params"], has_aux=True)
    shape = jax.tree.map(jnp.shape, logits)
    if shape != (len(inputs), num_classes):
        raise ValueError(
            f"the model must return logits of shape {len(inputs), num_classes}, (rows, classes), "
            f"not {shape}"
        )
    return logits, updates, pull_back(logits), apply("eval", variables["params"])


def _fingerprint(reference: str, program: Callable[..., Any], batches: Batches) -> dict[str, str]:
    """Of what the code computes, so a change in a helper counts, and one in a comment does not."""

    def whole(key: jax.Array, inputs: list[jax.Array]) -> list[Any]:
        return [program(k, key, x) for (k, _), x in zip(batches, inputs, strict=True)]

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for _, shape in batches]
    with _blamed_on(reference):
        traced = jax.jit(whole).trace(jax.random.key(0), shapes)
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
    source = ""
    with contextlib.suppress(OSError, TypeError):  # a compiled module has none
        source = inspect.getsource(_module(reference))
    return {
        "program": _digest(text),
        "source": _digest(source),
        "versions": ", ".join(f"{x.__name__} {x.__version__}" for x in (tsmix, jax, flax)),
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def require_same_code(out: Path, code: Fingerprints) -> None:
    """Over all seeds, since a table takes their mean."""
    for path in sorted(out.glob("runs/*/")) if code else ():
        record = folder.read_run(path)
        if not record and any(path.glob("checkpoints/step-*")):
            record = folder.read_plan(path / "checkpoints")
        name = first_changed(record.get("code", {}), code)
        if name is not None:
            is_method = f"-{file_name(name)}-seed" in path.name
            stale = out / "runs" / f"*-{file_name(name)}-seed*" if is_method else out
            raise ValueError(
                f"{out} holds runs made with other code under the name {name}; choose another "
                f"--out, or delete {stale} to train anew"
            )


def first_changed(saved: Mapping[str, Any], now: Fingerprints) -> str | None:
    """The first name that stands for other code now."""
    for name in saved.keys() & now.keys():
        old, new = saved[name], now[name]
        if old["program"] == new["program"]:
            continue
        if old["versions"] == new["versions"] or old["source"] != new["source"]:
            return name
        warnings.warn(
            f"earlier runs of {name} were made with {old['versions']}; its module is unchanged, "
            "but what that imports could not be compared",
            stacklevel=1,
        )
    return None
