"""Which of a checkout's files are source that a report must cover."""

import posixpath
import re
from collections.abc import Collection, Iterable

from harness.coverage.patch.checkout import Checkout
from harness.errors import HarnessError

_NOT_PRODUCT = re.compile(r"(.*/)?(tests?/.*|test_[^/]*|[^/]*_test\.py|conftest\.py)|setup\.py|noxfile\.py")


def locate(source: str, checkout: Checkout) -> str | None:
    """The folder or file of a package, module or path, from the checkout's root. The root itself is ""."""
    spelled = [source, f"{source}.py", source.replace(".", "/"), f"{source.replace('.', '/')}.py"]
    for place in (checkout.root / folder / name for folder in ("", "src") for name in spelled):
        path = posixpath.relpath(place.resolve(), checkout.root).removeprefix("./")
        if path == ".":
            return ""
        if any(file.endswith(".py") and under(file, [path]) for file in checkout.files):
            return path
    return None


def locate_all(sources: Iterable[str], checkout: Checkout) -> list[str]:
    places = {source: locate(source, checkout) for source in sources}
    for source, place in places.items():
        if place is None:
            raise HarnessError(
                f"--source {source} is no package, module or folder of Python files in {checkout.root}: "
                f"choose from {', '.join(packages(checkout)) or 'its folders'}"
            )
    return sorted({place for place in places.values() if place is not None})


def packages(checkout: Checkout) -> list[str]:
    """The checkout's top-level packages, without its tests."""
    inits = (path for path in checkout.files if re.fullmatch(r"(src/)?[^/]+/__init__\.py", path))
    return sorted(posixpath.dirname(path) for path in inits if is_product(path))


def is_product(path: str) -> bool:
    """Whether a file is neither a test nor a build script."""
    return not _NOT_PRODUCT.fullmatch(path)


def under(path: str, places: Iterable[str]) -> bool:
    return any(not place or path == place or path.startswith(f"{place}/") for place in places)


def expected_in_report(
    paths: Iterable[str], sources: Collection[str], reported: Iterable[str], checkout: Checkout
) -> set[str]:
    """Without `sources`, the packages and the top folders of reported files count, without their tests."""
    if sources:
        return {path for path in paths if under(path, sources)}
    tops = {_top(path) for path in (*reported, *(f"{package}/" for package in packages(checkout)))}
    return {path for path in paths if _top(path) in tops and is_product(path)}


def _top(path: str) -> str:
    return path.partition("/")[0] if "/" in path else ""
