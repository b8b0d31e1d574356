"""Showing that a long job is alive: a line that redraws on a terminal, and plain lines in a CI log."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

#: Seconds between two showings.
TERMINAL_PERIOD, LOG_PERIOD = 1.0, 30.0
# Save the cursor, stop wrapping, write, clear the rest of the line, wrap again, go back.
_IN_PLACE = "\x1b7\x1b[?7l\x1b[2m{}\x1b[0m\x1b[K\x1b[?7h\x1b8"


@contextmanager
def progress(descriptor: int, name: str, doing: Callable[[], str], *, in_place: bool) -> Iterator[None]:
    """While the block runs, write what is going on to a file descriptor. A quick block writes nothing."""
    done, started = threading.Event(), time.monotonic()

    def show() -> None:
        shown = False
        with suppress(OSError):
            while not done.wait(TERMINAL_PERIOD if in_place else LOG_PERIOD):
                status = f"{doing()}, {time.monotonic() - started:.0f}s"
                plain = ("" if shown else "\n") + f"multigpu: {name}: {status}\n"
                os.write(descriptor, (_IN_PLACE.format(f" {status}") if in_place else plain).encode())
                shown = True
            if shown and in_place:
                os.write(descriptor, b"\x1b[K")

    thread = threading.Thread(target=show, name="multigpu-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
