"""The debug log. Every process of a run appends to the file that ``MULTIGPU_DEBUG`` names."""

import logging
import os

VARIABLE = "MULTIGPU_DEBUG"


def start(file: str | os.PathLike[str] | None = None) -> None:
    """Log to `file`, or to the file that the variable names, and have child processes do the same."""
    logger = logging.getLogger("harness")
    if (file := file or os.environ.get(VARIABLE)) and not logger.handlers:
        handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(name)s: %(message)s"))
        os.environ[VARIABLE] = handler.baseFilename
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
