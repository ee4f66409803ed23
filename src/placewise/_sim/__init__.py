"""Simulated GPUs, which compute on the CPU and refuse what real ones refuse."""

# The end of torch's import may start a simulation, for which no module here can be half imported.
import torch  # noqa: F401
