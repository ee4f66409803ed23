"""Holding the simulator against a real GPU. Only `probes`, `answers` and `worker` import torch."""
