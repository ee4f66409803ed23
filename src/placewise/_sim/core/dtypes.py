"""Families of dtypes."""

import torch

INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
HALVES = frozenset({torch.float16, torch.bfloat16})
QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32})
