import warnings

import pytest

from tsmix._src.console.command import Parser, run_command


@pytest.fixture
def parser():
    parser = Parser("tool")
    parser.add_argument("--label-column", dest="label_columns")
    parser.add_argument("--drop-missing", action="store_true")
    parser.add_argument("--ignore-label")
    return parser


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("give `label_columns`", "give --label-column"),
        ('give `label_columns="y"`', "give --label-column y"),
        (
            "give `drop_missing=True` or `ignore_label=-100`",
            "give --drop-missing or --ignore-label=-100",
        ),
        ("`mask` has no flag", "`mask` has no flag"),
    ],
)
def test_arguments_become_flags_in_errors_and_warnings(parser, capsys, message, shown):
    def command():
        warnings.warn(message, stacklevel=1)
        raise ValueError(message)

    assert run_command(parser, command) == 2
    assert capsys.readouterr().err == f"warning: {shown}\nerror: {shown}\n"


@pytest.mark.parametrize(("setting", "traced"), [("1", True), ("0", False), ("", False)])
def test_debugging_shows_the_traceback(parser, capsys, monkeypatch, setting, traced):
    monkeypatch.setenv("TSMIX_DEBUG", setting)
    assert run_command(parser, lambda: int("x")) == 2
    lines = capsys.readouterr().err.splitlines()
    assert lines[0].startswith("Traceback") == traced and lines[-1].startswith("error: ")


def test_the_console_imports_nothing_slow(python):
    script = "import sys; from tsmix._src.console import progress, tables; print(*sys.modules)"
    modules = set(python("-c", script).stdout.split())
    assert "tsmix._src.console.command" in modules and not modules & {"jax", "numpy", "rich"}
