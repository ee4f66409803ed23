"""Checking the simulator on a real GPU. Only the probes, `answers` and `worker` import torch."""
