"""Joining a distributed job on the right device."""

import importlib
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.distributed as dist

from placewise._devices import DeviceUnavailableError, accelerator, set_device
from placewise._devices.accelerator import UNINDEXED
from placewise._devices.parse import DeviceLike, Request, parse
from placewise._devices.resolve import DEVICE_VARIABLE, choose, locate, stage_device

from .launchers import TORCHRUN, Launch, detect, has_own_gpus, master_variables


@dataclass(frozen=True)
class World:
    """This process's place in its job. As a context manager, it destroys the group on exit."""

    __module__ = "placewise"

    rank: int
    size: int
    local_rank: int
    device: torch.device
    _ending: ExitStack = field(default_factory=ExitStack, repr=False, compare=False)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which by custom prints and saves."""
        return self.rank == 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._ending.close()


def init_distributed(
    device: DeviceLike = "auto", backend: str | None = None, **options: Any
) -> World:
    """Bind this process to its device, then start the default process group.

    Works under torchrun, mpirun and srun, and with no launcher as a world of one. `backend`
    defaults to torch's choice for the device, and `options` go to `init_process_group`. Among
    them, `device_id=None` stops an accelerator's communicator from being formed at once.
    """
    if not dist.is_available():
        raise RuntimeError("This torch was built without torch.distributed. Install one with it.")
    if dist.is_initialized():
        raise RuntimeError(
            "The default process group exists already. Call init_distributed once, in place of "
            "init_process_group, or destroy the group first."
        )
    if fixed := sorted(options.keys() & {"rank", "world_size"}):
        raise TypeError(f"init_distributed takes {' and '.join(fixed)} from the launcher.")
    launch = detect(os.environ)
    bound = _rank_device(device, launch)
    if backend is None:
        backend = dist.get_default_backend_for_device(bound)
    device_id = options.pop("device_id", True)
    if device_id is True:
        device_id = None if bound.type in UNINDEXED else bound
    if device_id is not None and device_id is not False:
        options["device_id"] = device_id

    # This module has the default group as a default argument. Imported later, as DDP and the
    # optimizers would, it keeps the group's threads alive, and those can abort Python's exit.
    importlib.import_module("torch.distributed.nn")

    with ExitStack() as undo:
        if options.get("store") is None and options.get("init_method") is None:
            if launch.size == 1:
                options["store"] = _private_store()
            else:
                _export(master_variables(launch, os.environ), undo)
        with ExitStack() as unbind:
            if bound.type not in UNINDEXED:
                unbind.callback(
                    accelerator.select, bound.type, accelerator.current_index(bound.type)
                )
            # NCCL puts its buffers on the current device, which is GPU 0 until one is chosen.
            set_device(bound)
            dist.init_process_group(backend, rank=launch.rank, world_size=launch.size, **options)
            unbind.pop_all()
        undo.callback(_destroy, dist.group.WORLD)
        return World(launch.rank, launch.size, launch.local_rank or 0, bound, undo.pop_all())


def _rank_device(device: DeviceLike, launch: Launch) -> torch.device:
    request, variable = parse(device), None
    if request is None:
        staged = stage_device()
        request, variable = (
            (Request(staged.type, None), None) if staged else choose(DEVICE_VARIABLE)
        )
    found = locate(request, variable)
    if found.type in UNINDEXED or launch.launcher is None:
        return found
    visible, ranks = accelerator.count(found.type), launch.fewest_local_ranks
    # Schedulers and wrapper scripts can show each task its own GPU; torchrun alone never does.
    is_shared = (
        launch.launcher is TORCHRUN
        and launch.local_size
        and not accelerator.visibility_setting(found.type)
    )
    if (visible == 1 and not is_shared) or has_own_gpus(launch, visible, os.environ):
        return found
    if request.index_asked is not None:
        if variable is not None and ranks > 1:
            raise ValueError(
                f"{variable}={os.environ[variable]} would put all {ranks} ranks of this machine on "
                f"one device. Drop the index: {variable}={found.type}."
            )
        return found
    if launch.local_rank is None:
        raise ValueError(
            f"LOCAL_RANK is not set, so rank {launch.rank} cannot choose among {visible} "
            f"{found.type} devices. Set it, name a device, or show each process only one."
        )
    if ranks > visible:
        raise DeviceUnavailableError(
            f"This machine has more local ranks ({ranks}) than {found.type} devices ({visible}). "
            f"{accelerator.why_absent(found.type)} Start fewer ranks, or pass device='cpu'."
        )
    return torch.device(found.type, launch.local_rank)


def _private_store() -> "dist.Store":
    """A store for a world of one, which needs no agreed port."""
    if hasattr(dist, "HashStore"):  # Windows has none.
        return dist.HashStore()
    return dist.TCPStore("127.0.0.1", 0, world_size=1, is_master=True)


def _export(variables: dict[str, str], undo: ExitStack) -> None:
    for name, value in variables.items():
        if name in os.environ:
            undo.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            undo.callback(os.environ.pop, name, None)
        os.environ[name] = value


def _destroy(group: object) -> None:
    # The caller may have destroyed it, and may even have started another.
    if dist.is_initialized() and dist.group.WORLD is group:
        dist.destroy_process_group()
        # gloo's threads need the GIL to drop their last work. DDP's reducer holds the GIL as it
        # frees the group and joins them, and so hangs if it is first. torch has no way to wait for
        # them, so give them a turn.
        time.sleep(0.02)
