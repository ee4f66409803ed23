"""The handle of an asynchronous call, as Python and as C++ get it."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from placewise._sim.backends.cuda.races.watcher import Races
from placewise._sim.core.frames import hide_own_frames
from placewise._sim.core.machine import state
from placewise._sim.core.torch_private import C

from .communicator import Operation

_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


class Work(dist.Work):
    """Waiting blocks the process, where NCCL would hold back a stream. So does `get_future`.

    Races go by NCCL's meaning: the host has waited only if the call `blocks`, as a barrier does.
    """

    def __init__(
        self, operations: Sequence[Operation], outputs: list[torch.Tensor], blocks: bool = False
    ) -> None:
        super().__init__()
        self.operations = operations
        self.outputs = outputs
        self._blocks = blocks or "1" in map(os.environ.get, _BLOCKING_WAIT)

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            for operation in self.operations:
                operation.communicator.finish(operation, timeout)
                if state.machine is not None:
                    races = state.machine.part(Races)
                    races.collective_waited(operation.index, operation.mark)
                    if timeout or self._blocks:
                        races.host_waits(operation.mark)
        except BaseException as error:
            hide_own_frames(error)
            raise
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return all(operation.is_ready() for operation in self.operations) and self._finish()

    def _finish(self) -> bool:
        """Wait, so that any stream may use the results."""
        self._blocks = True
        return self.wait()

    def exception(self) -> BaseException | None:
        return next(filter(None, (operation.error for operation in self.operations)), None)

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def get_future(self) -> "torch.futures.Future[Any]":
        """Its callbacks thus run on the caller's thread, which is in the simulation.

        Which stream waits for the future is not seen, so all count as having done so.
        """
        self._finish()
        return _future_of(self.result())

    def get_future_result(self) -> "torch.futures.Future[Any]":
        self._finish()
        return _future_of(int(C._distributed_c10d.WorkResult.SUCCESS))

    def boxed(self) -> Any:
        return self.deferred().boxed()

    # C++ keeps no Python subclass alive, so it gets one of torch's own classes.

    def deferred(self) -> Any:
        """For C++ that only ever waits."""
        return C._distributed_c10d.PythonCallbackWork(self.wait)

    def completed(self) -> Any:
        """For C++ that may also ask for a future or a result."""
        return C._distributed_c10d._create_work_from_future(self.get_future())


def _future_of(value: object) -> "torch.futures.Future[Any]":
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    return future
