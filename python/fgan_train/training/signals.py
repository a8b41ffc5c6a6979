"""Lets a run finish its step and save before a signal ends it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold back the signals that stop a run, listing them, and deliver the first on leaving."""
    received: list[int] = []
    handlers: dict[int, Any] = {}

    def child_ended(number: int, frame: Any) -> None:
        # A signal to the whole group ends a DataLoader's workers, and torch's handler then raises
        # in the middle of a step or a save. The loader reports it anyway, at its next batch.
        with suppress(RuntimeError):
            handlers[number](number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in STOPS:
            # An ignored signal stays so, and a handler set outside Python could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                handlers[number] = signal.signal(number, lambda n, _frame: received.append(n))
        if callable(handler := signal.getsignal(signal.SIGCHLD)):
            handlers[signal.SIGCHLD] = handler
            signal.signal(signal.SIGCHLD, child_ended)
    try:
        yield received
    finally:
        for restored, handler in handlers.items():
            signal.signal(restored, handler)
        if received:
            signal.raise_signal(received[0])
