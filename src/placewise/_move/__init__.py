"""`to_device`: moving batches, modules and optimizers."""
