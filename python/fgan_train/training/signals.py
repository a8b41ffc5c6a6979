"""Lets a run finish its step and save before a signal ends it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold back Ctrl-C and SIGTERM, listing them, and deliver the first on leaving."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _frame: received.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if in_main else ())
        # An ignored signal stays ignored, and a handler set outside Python could not be put back.
        if signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
