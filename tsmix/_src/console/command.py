"""The conventions of a command: flags, exit codes and one-line errors."""

import argparse
import contextlib
import functools
import os
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Container, Iterator
from typing import Any, NoReturn

from tsmix._src.console import process


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)}\n")

    def given(self, flags: argparse.Namespace, names: Container[str]) -> list[str]:
        """The words that set those of the named flags that are not at their defaults."""
        words = []
        for action in (x for x in self._actions if x.dest in names):
            flag, value = action.option_strings[-1], getattr(flags, action.dest)
            if value == action.default:
                continue
            if value is True or action.nargs == "+":
                words += [flag] + ([] if value is True else value)
                continue
            for text in map(str, value if isinstance(value, list) else [value]):
                words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
        return words

    def as_flags(self, message: str) -> str:
        """Spells the library's `name` and `name="value"`, in backticks, as this command's flags."""
        flags = {x.dest: x.option_strings[-1] for x in self._actions if x.option_strings}

        def spell(match: re.Match[str]) -> str:
            name, value = match[1], (match[2] or "True").strip("\"'")
            if name not in flags:
                return match[0]
            joint = "=" if value.startswith("-") else " "  # or argparse would take it for a flag
            return flags[name] + ("" if value == "True" else joint + value)

        return re.sub(r"`(\w+)(?:=([^`]+))?`", spell, message)


def run_command(
    parser: Parser,
    command: Callable[[], int | None],
    stopped: str = "The same command goes on from what was saved.",
) -> int:
    """The command's own code or 0; 2 on bad input, 1 if training diverged, 128 + N on signal N."""
    try:
        with _plain_stops_and_warnings(parser):
            code = command()
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        cause = "out of memory" if isinstance(error, MemoryError) else str(error)
        if isinstance(error, OSError) and error.filename and error.strerror:
            cause = f"{error.filename}: {error.strerror}"
        if os.environ.get("TSMIX_DEBUG", "0") not in ("", "0"):
            traceback.print_exc()
        note(f"error: {_one_line(parser, cause)}")
        return 1 if isinstance(error, FloatingPointError) else 2
    except KeyboardInterrupt as stop:
        note(f"Stopped. {stopped}")
        return 128 + (signal.SIGTERM if str(stop) == "SIGTERM" else signal.SIGINT)
    return code or 0


@contextlib.contextmanager
def _plain_stops_and_warnings(parser: Parser) -> Iterator[None]:
    """SIGTERM unwinds as Ctrl-C does, and a warning is one line."""

    def show(message: object, *_: Any, **__: Any) -> None:
        if not process.heal_cache(str(message)):
            note(f"warning: {_one_line(parser, message)}")

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = show
        warnings.filterwarnings("always", process.CACHE_COMPLAINT)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        yield


def _one_line(parser: Parser, message: object) -> str:
    return printable(parser.as_flags(" ".join(str(message).splitlines())))


def _terminate(*_: object) -> NoReturn:
    raise KeyboardInterrupt("SIGTERM")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def integer(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
    span = f"from {minimum} " + (f"to {maximum}" if maximum else "up")
    return functools.partial(_parse, int, minimum, maximum or 2**31 - 1, f"a whole number {span}")


def number(low: float, high: float) -> Callable[[str], float]:
    return functools.partial(_parse, float, low, high, f"a number from {low:g} to {high:g}")


def _parse(kind: type, low: float, high: float, wanted: str, text: str) -> Any:
    with contextlib.suppress(ValueError):
        if low <= kind(text) <= high:
            return kind(text) + 0  # no negative zero in a folder's name
    raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
