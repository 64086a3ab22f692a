"""Each public name is documented in full. The examples run as doctests."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest

import tsmix

FACES = [f"tsmix.{x.name}" for x in pkgutil.iter_modules(tsmix.__path__) if x.name[0] != "_"]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, ["tsmix", *FACES])
    for name in module.__all__
}
CLASSES = [name for name, value in PUBLIC.items() if isinstance(value, type)]


def sections(value):
    """A Google-style docstring's sections, by their headings."""
    text = inspect.cleandoc(value.__doc__ or "")
    return dict(re.findall(r"(?m)^(\w+):\n((?: .*\n?|\n)+)", text))


def entries(section):
    """The names that begin an entry. One entry may have several: `logits, labels: ...`."""
    indent = re.match(" *", section)[0]
    heads = re.findall(rf"(?m)^{indent}([*\w][*\w, ]*):", section)
    return {name for head in heads for name in re.findall(r"\w+", head)}


@pytest.mark.parametrize("name", [x for x in PUBLIC if callable(PUBLIC[x]) and x not in CLASSES])
def test_a_function_has_its_arguments_its_result_and_an_example(name):
    found, signature = sections(PUBLIC[name]), inspect.signature(PUBLIC[name])
    assert entries(found.get("Args", "")) == set(signature.parameters)
    assert "Returns" in found or "Yields" in found or signature.return_annotation in (None, "None")
    assert ">>>" in found.get("Example", "")


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_a_docstring_with_its_fields(name):
    value = PUBLIC[name]
    assert value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")  # Python's own
    fields = set(getattr(value, "_fields", ()))
    if dataclasses.is_dataclass(value):
        fields = {field.name for field in dataclasses.fields(value) if field.name[0] != "_"}
    if value.__base__.__module__.startswith("flax"):
        fields -= {"parent", "name"}
    found = sections(value)
    assert fields <= entries(found.get("Attributes", "")) | entries(found.get("Args", ""))
