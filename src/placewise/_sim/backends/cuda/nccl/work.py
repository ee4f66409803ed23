"""The handle of an asynchronous call, as Python and as C++ get it."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from placewise._sim.core.frames import hide_own_frames
from placewise._sim.core.torch_private import C

from .communicator import Operation


class Work(dist.Work):
    """Waiting blocks the host, where NCCL would hold back a stream. So does `get_future`."""

    def __init__(self, operations: Sequence[Operation], outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.operations = operations
        self.outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            for operation in self.operations:
                operation.communicator.finish(operation, timeout)
        except BaseException as error:
            hide_own_frames(error)
            raise
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return all(operation.is_ready() for operation in self.operations) and self.wait()

    def exception(self) -> BaseException | None:
        return next(filter(None, (operation.error for operation in self.operations)), None)

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def get_future(self) -> "torch.futures.Future[Any]":
        """Its callbacks thus run on the caller's thread, which is in the simulation."""
        return _future_of(self.result())

    def get_future_result(self) -> "torch.futures.Future[Any]":
        self.wait()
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
