"""Finding the tensors in a batch or a module, and rebuilding it round new ones."""
