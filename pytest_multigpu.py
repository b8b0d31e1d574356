"""The module that pytest loads. It reaches the plugin by path, without importing `harness`.

A project may have a package of its own by that name, which its tests must still be able to import.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parent / "harness" / "plugin")]
pytest_plugins = ["pytest_multigpu.entry"]
