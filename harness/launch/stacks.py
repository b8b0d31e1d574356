"""Reading and showing the Python stack of a rank that hangs or has crashed."""

import linecache
import re
import signal
from collections.abc import Sequence
from pathlib import Path

from harness.launch.messages import Frame

#: Makes a rank write its stacks from C, which needs no GIL, and then die. Nothing else uses it.
DUMP_SIGNAL = signal.SIGRTMAX - 3

_HERE = f"{Path(__file__).parent}/"
_MAX_FRAMES = 30


def is_internal(file: str) -> bool:
    return file.startswith(_HERE)


def read_dump(dump: str, *, crashed: bool) -> tuple[Frame, ...]:
    """From `faulthandler`'s text: the thread that crashed, or else the main one, which it lists last."""
    threads = re.findall(r"^(Current thread|Thread) .*\n((?:  .*\n)*)", dump, re.MULTILINE)
    texts = [text for kind, text in threads if crashed and kind == "Current thread"]
    text = (texts or [text for _, text in threads] or [""])[-1]
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', text)
    return tuple(Frame(file, int(line), function) for file, line, function in reversed(found))


def show(stack: Sequence[Frame]) -> str:
    """The job's own frames as in a traceback, with the middle of a deep stack left out."""
    start = next((at for at, frame in enumerate(stack) if is_internal(frame.file)), 0)
    shown = [_show_frame(frame) for frame in stack[start:] if not is_internal(frame.file)]
    if len(shown) > _MAX_FRAMES:
        half = _MAX_FRAMES // 2
        shown[half:-half] = [f"... {len(shown) - _MAX_FRAMES} more frames ..."]
    return "\n".join(shown)


def _show_frame(frame: Frame) -> str:
    linecache.checkcache(frame.file)
    source = linecache.getline(frame.file, frame.line or 0).strip()
    return f'File "{frame.file}", line {frame.line}, in {frame.function}' + (
        f"\n  {source}" if source else ""
    )
