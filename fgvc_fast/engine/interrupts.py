"""Ctrl-C and SIGTERM, held back until the run is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect the signals in the list that this yields, and act on the first once the block ends.

    Ctrl-C then raises `KeyboardInterrupt`, and SIGTERM `SystemExit`. A second Ctrl-C does not wait.
    """
    received: list[int] = []

    def collect(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {n: signal.signal(n, collect) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield received
    except RuntimeError:
        if not received:  # else the signal has also ended a process that the step needed, such as the compiler
            raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
