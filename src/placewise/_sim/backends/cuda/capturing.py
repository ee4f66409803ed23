"""Which streams are being captured into a graph. Their work is recorded, and does not run."""

from typing import Any

from placewise._sim.core.machine import Machine


def captures(machine: Machine) -> dict[tuple[int, int], Any]:
    """A part of the machine: the `graphs.capture.Capture` of each, by GPU and stream number."""
    return {}
