"""Starting, watching and ending ranks."""

from harness.errors import JobError
from harness.launch.devices import NotEnoughDevices
from harness.launch.hooks import Hook, RankSpec
from harness.launch.launcher import Launcher
from harness.layout import Device

__all__ = ["Device", "Hook", "JobError", "Launcher", "NotEnoughDevices", "RankSpec"]
