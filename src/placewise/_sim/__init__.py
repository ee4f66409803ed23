"""Simulated CUDA GPUs. `errors` and `options` import no torch, for the command line and pytest."""
