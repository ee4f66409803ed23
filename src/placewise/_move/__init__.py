"""`to_device`: moving batches, modules and optimizers."""

from .to_device import to_device as to_device
