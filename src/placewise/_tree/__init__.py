"""Finding the tensors in a batch or a module, and rebuilding it around new ones."""

from .walk import register as register
