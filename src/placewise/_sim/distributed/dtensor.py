"""DTensor's random numbers. It gives each shard its own by editing a CUDA generator's state."""

import hashlib
import sys
from typing import Any

import torch

from ..patches import Patches
from ..torch_private import unseen

_RANDOM = "torch.distributed.tensor._random"
_SEED_BYTES, _PHILOX_BYTES = 8, 16


def install(patches: Patches) -> None:
    def patch() -> None:
        patches.wrap(sys.modules[_RANDOM]._PhiloxState, "__init__", _as_seed_and_offset)

    patches.on_import(_RANDOM, patch)


def _as_seed_and_offset(original: Any, philox: Any, state: torch.Tensor) -> None:
    """A simulated GPU's state is the CPU generator's, and it takes CUDA's two numbers in return.

    The offset is a digest of the whole state. So ranks that agree on one agree on the other, and
    restoring a saved state, as activation checkpointing does, repeats the draws.
    """
    original(philox, state)
    if philox.state.nbytes > _PHILOX_BYTES:
        with unseen():
            saved = bytes(philox.state.tolist())
        # A multiple of 4, as CUDA's are, that leaves room to count on.
        offset = 4 * int.from_bytes(hashlib.blake2b(saved, digest_size=7).digest())
        numbers = saved[:_SEED_BYTES] + offset.to_bytes(8, sys.byteorder)
        original(philox, torch.tensor(list(numbers), dtype=torch.uint8, device="cpu"))
