"""The checks and syncs of ATen's own code, which every kind of GPU goes through.

Paths in the comments are under aten/src/ATen/native in PyTorch.
"""
