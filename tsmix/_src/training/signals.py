"""Holds Ctrl-C and SIGTERM back until the state is saved."""

import signal
import threading
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class DeferredStop:
    """Leaving the block delivers the signal that came. A second one is delivered at once."""

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self.received and error_type is None:
            self.deliver(self.received)
        self._restore()

    def deliver(self, number: int) -> None:
        """Runs the handler that was there before. If that lets the program go on, so be it."""
        self._restore()
        self.received = 0
        signal.raise_signal(number)

    def _receive(self, number: int, _: object) -> None:
        self.received = number
        self._restore()

    def _restore(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
