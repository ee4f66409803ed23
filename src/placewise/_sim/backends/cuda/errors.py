"""An error of the CUDA runtime, as torch words it in c10/cuda/CUDAException.cpp."""

import torch

_ADVICE = (
    "CUDA kernel errors might be asynchronously reported at some other API call, so the "
    "stacktrace below might be incorrect.\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
)


def cuda_error(text: str, note: str) -> Exception:
    error = torch.AcceleratorError(f"CUDA error: {text}\n{_ADVICE}")
    vars(error)["_placewise"] = True  # It is no failure of a CPU kernel.
    error.add_note(note)
    return error
