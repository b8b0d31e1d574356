"""Each pytest run's own folder inside the report folder, and clearing away those of earlier runs."""

import fcntl
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from harness.errors import HarnessError

#: Marks a folder as a run's. Every process of the run holds a shared lock on it.
RUN_CLAIM = ".multigpu-run"
#: The files that a run writes. Nothing else is ever deleted.
_OURS = re.compile(
    r"workerlog\.\d+|rank\d+\.(json|safetensors)|(calibration(-followed)?|inputs)\.json|\..+\.(lock|returned)"
)


def make_report_folder(report: Path) -> None:
    try:
        with suppress(FileExistsError):
            report.mkdir(parents=True)
            (report / ".gitignore").write_text("*\n")
        tempfile.TemporaryFile(dir=report).close()
    except OSError as error:
        raise HarnessError(
            f"the report folder {report} cannot be written ({error.strerror}): name another"
        ) from None


def claim_run_folder(report: Path, run: str) -> tuple[Path, IO[str]]:
    """The run's folder, and the file that protects it while it is open."""
    make_report_folder(report)
    folder = report / f"run-{run[:8]}"
    folder.mkdir(exist_ok=True)
    claim = (folder / RUN_CLAIM).open("a")
    fcntl.flock(claim, fcntl.LOCK_SH)
    ages = {}
    for other in report.glob(f"run-*/{RUN_CLAIM}"):
        with suppress(OSError):
            ages[other] = other.parent.stat().st_mtime_ns
    ages.pop(folder / RUN_CLAIM, None)
    # The newest stays: someone may be reading its logs while they run the failure again.
    for other in sorted(ages, key=ages.__getitem__)[:-1]:
        with suppress(OSError), other.open() as idle:
            fcntl.flock(idle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _clear(other.parent)
    return folder, claim


def run_folders(report: Path) -> list[Path]:
    return [claim.parent for claim in report.glob(f"run-*/{RUN_CLAIM}")]


def _clear(run: Path) -> None:
    jobs = [path for path in run.iterdir() if path.is_dir() and not path.is_symlink()]
    for folder in (*jobs, run):
        for path in folder.iterdir():
            if path.is_file() and (_OURS.fullmatch(path.name) or path == run / RUN_CLAIM):
                path.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
