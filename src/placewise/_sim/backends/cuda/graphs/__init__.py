"""CUDA graphs. `graph` is torch's class, `capture` records work, and `recording` replays it.

`torch.cuda.graph` and `make_graphed_callables` stay torch's own.
"""
