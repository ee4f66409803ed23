"""Naming a device, asking it questions, and choosing a precision for it."""

from .resolve import DeviceUnavailableError as DeviceUnavailableError
from .resolve import Memory as Memory
from .resolve import device_index as device_index
from .resolve import memory as memory
from .resolve import resolve as resolve
from .resolve import set_device as set_device
from .resolve import synchronize as synchronize
