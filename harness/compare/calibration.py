"""The noise of a baseline: how far each tensor moves when the weights are nudged by a rounding error."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from harness import stored
from harness.compare.factors import Fit, fit_gradients
from harness.compare.measure import measure_all
from harness.errors import HarnessError
from harness.trace.reader import Trace

FORMAT, VERSION = "multigpu-calibration", 1


@dataclass(frozen=True)
class Noise:
    name: str
    step: int
    #: The largest absolute difference that any nudged run showed.
    error: float
    #: Set when a nudged run could not be compared at all.
    problem: str | None = None
    #: The most elements of a gradient that are 0 in the baseline and not in a nudged run: those cancel by
    #: chance. None in a calibration from release 0.1.0.
    strays: int | None = None
    #: For a gradient in half precision, the largest that any nudged run showed of: its factor's distance
    #: from 1, `Fit.projection` and `Fit.distance`.
    factor: float | None = None
    projection: float | None = None
    distance: float | None = None


@dataclass(frozen=True)
class Calibration:
    #: Those of the trace that it was measured on.
    checksums: tuple[int, ...]
    #: Whether the nudged runs followed the baseline. It holds only for runs that do the same.
    followed: bool
    runs: int
    noise: tuple[Noise, ...]


def calibrate(baseline: Trace, nudged: Iterable[Trace]) -> Calibration:
    """Each nudged run is read once, and is no longer needed when the next is asked for."""
    worst: dict[tuple[str, int], Noise] = {}
    followed = []
    for trace in nudged:
        followed.append(trace.followed)
        measurements = measure_all(baseline, trace)
        fits = fit_gradients(baseline, trace, measurements)
        for found in measurements:
            known = worst.get(found.key, Noise(*found.key, 0.0))
            error, strays = max(known.error, found.error), max(known.strays or 0, found.strays)
            noise = replace(known, error=error, problem=known.problem or found.problem, strays=strays)
            worst[found.key] = _with_fit(noise, fits[found.key]) if found.key in fits else noise
    return Calibration(baseline.checksums, any(followed), len(followed), tuple(worst.values()))


def _with_fit(noise: Noise, fit: Fit) -> Noise:
    return replace(
        noise,
        factor=max(noise.factor or 0.0, abs(float(fit.whole.excess[0]))),
        projection=max(noise.projection or 0.0, fit.projection),
        distance=max(noise.distance or 0.0, fit.distance),
    )


def calibration_path(folder: Path, followed: bool) -> Path:
    return folder / ("calibration-followed.json" if followed else "calibration.json")


def write_calibration(baseline: Trace, calibration: Calibration) -> None:
    stored.write(calibration_path(baseline.folder, calibration.followed), calibration, FORMAT, VERSION)


def read_calibration(baseline: Trace, followed: bool) -> Calibration | None:
    """The calibration that a trace carries for runs that follow it, or for runs that do not."""
    path = calibration_path(baseline.folder, followed)
    if not path.exists():
        return None
    calibration = stored.read(path, Calibration, FORMAT, VERSION)
    if calibration.checksums != baseline.checksums:
        raise HarnessError(f"{path} was measured on another trace: delete it, or record again")
    return calibration
