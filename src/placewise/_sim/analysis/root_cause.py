"""Whom to blame for a refused call: its misplaced tensors, and all that one move would mend."""

from collections.abc import Sequence
from typing import NamedTuple

from placewise._sim.core.call import Operand
from placewise._sim.core.machine import current
from placewise._sim.core.owners import Holding, Role, holding_of, holdings
from placewise._sim.core.placement import HOST, Placement, placement_of


class Blame(NamedTuple):
    origins: list[Placement]
    module: str  # the path of the module that was never moved, if that is the mistake


def suspects(operands: Sequence[Operand]) -> list[Operand]:
    """Those that may be misplaced. None where they agree, and it is the call that cannot be."""
    if len({operand.index for operand in operands}) < 2:
        return []
    on_host = [operand for operand in operands if operand.index == HOST]
    # Beside a real culprit may stand a CPU scalar or index, which is within its rights.
    rest = [o for o in on_host if o.tensor.dim() and o.name != "indices"]
    return rest or on_host or list(operands)


def blame(among: Sequence[Operand]) -> Blame:
    held = holdings()
    found = [(operand, holding_of(operand, held)) for operand in among]
    owned = [holding[0] for _, holding in found if holding]
    culprits = list(among)
    if among[0].index != HOST:
        # Two GPUs. A batch that is not on its model's takes its own to every later result.
        loose = [operand for operand, holding in found if not holding]
        elsewhere = [operand for operand in among if operand.index != current().selected()]
        culprits = loose if owned and loose else elsewhere[-1:]
    origins = [operand.placement.origin for operand in culprits]
    module = ""
    for holding in owned:
        path, members = _left_behind_with(holding, held)
        module = module or path
        origins += (placement_of(member.tensor).origin for member in members)
    return Blame(origins, module)


def _left_behind_with(holding: Holding, held: list[Holding]) -> tuple[str, list[Holding]]:
    """The largest module round the tensor that is wholly on its device, or else its container."""
    index = placement_of(holding.tensor).index

    def is_here(other: Holding) -> bool:
        return placement_of(other.tensor).index == index

    parts = holding.culprit.split(".") if holding.role is not Role.OPTIMIZER_STATE else []
    for length in range(1, len(parts) + 1):
        path = ".".join(parts[:length])
        inside = [other for other in held if other.path.startswith(f"{path}.")]
        movable = [other for other in inside if other.role is Role.REGISTERED]
        if movable and all(map(is_here, movable)):
            return path, list(filter(is_here, inside))
    if holding.role is Role.REGISTERED:
        return "", [holding]
    return "", [other for other in held if other.culprit == holding.culprit and is_here(other)]
