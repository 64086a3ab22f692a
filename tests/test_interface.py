"""What is released stays: the public names, their signatures, and the direction of imports."""

import ast
import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

ROOT = Path(__file__).parent.parent
FACES = ["tsmix", *sorted(f"tsmix.{p.stem}" for p in (ROOT / "tsmix").glob("[a-z]*.py"))]
LAYERS = [
    {"core", "console"},
    {"temperature", "mixing", "models", "data", "theory", "decisions"},
    {"calibrators", "metrics", "training"},
    {"analysis", "files", "adapters"},
    {"report", "estimators", "serving"},  # the last two are names in released pickles
    {"cli"},
]


def describe(value):
    if isinstance(value, enum.EnumType):
        return " " + " ".join(f"{member.name}={member.value}" for member in value)
    if dataclasses.is_dataclass(value):
        fields = [f for f in dataclasses.fields(value) if f.name not in ("parent", "name")]
        members = [n for n, v in vars(value).items() if isinstance(v, property | classmethod)]
        names = [
            f.name
            + (
                ""
                if f.default is dataclasses.MISSING
                else f"={getattr(f.default, '__name__', None) or repr(f.default)}"
            )
            for f in fields
        ]
        return " " + " ".join(name for name in names + members if not name.startswith("_"))
    if isinstance(value, tuple):
        return f" = {value}"
    if isinstance(value, type):
        return f" < {value.__base__.__name__}"
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def public_interface():
    modules = map(importlib.import_module, FACES)
    return [
        f"{module.__name__}.{name}{describe(getattr(module, name))}".rstrip()
        for module in modules
        for name in sorted(module.__all__)
    ]


def test_names_and_signatures_are_pinned():
    assert public_interface() == (ROOT / "tests/fixtures/interface.txt").read_text().splitlines()


def test_imports_point_one_way():
    rank = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    for path in (ROOT / "tsmix" / "_src").rglob("[a-z]*.py"):
        own = path.relative_to(ROOT / "tsmix" / "_src").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    parts = f"{node.module}.{alias.name}".split(".")
                    assert parts[0] != "experiments", path
                    if parts[:2] == ["tsmix", "_src"]:
                        assert parts[2] == own or rank[parts[2]] < rank[own], (path, parts)
                    elif parts[0] == "tsmix":
                        assert own == "cli" or parts[1] == "__version__", (path, parts)


def test_pmap_and_orbax_live_in_one_file_each():
    files = [*(ROOT / "tsmix").rglob("*.py"), *(ROOT / "experiments").rglob("*.py")]
    for text, name in (("jax.pmap(", "devices.py"), ("from orbax", "checkpoints.py")):
        assert [path.name for path in files if text in path.read_text(encoding="utf-8")] == [name]
    assert not (ROOT / "experiments" / "__init__.py").exists()


def test_import_is_light_and_changes_nothing(python):
    script = """
import sys, jax
settings = dict(jax.config.values)
from tsmix import *
import tsmix
heavy = {"flax", "optax", "orbax", "matplotlib", "tensorflow_datasets"} & set(sys.modules)
assert not heavy, heavy
assert jax.config.values == settings
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert tsmix.models.ResNeXt
"""
    run = python("-c", script)
    assert run.returncode == 0, run.stderr
