"""torch's warnings name the caller's line, not that of the simulator's frame in between."""

import warnings
from typing import Any

from placewise._sim.core.frames import is_ours, outside_frame
from placewise._sim.core.stand_ins import TorchPatches


def install(patches: TorchPatches) -> None:
    patches.wrap(warnings, "_showwarnmsg", _show)


def _show(original: Any, warning: warnings.WarningMessage) -> None:
    if is_ours(warning.filename) and (frame := outside_frame()):
        warning.filename, warning.lineno = frame.f_code.co_filename, frame.f_lineno
    original(warning)
