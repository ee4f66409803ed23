"""An error of the CUDA runtime, as torch words it in c10/cuda/CUDAException.cpp."""

import torch

_ADVICE = (
    "CUDA kernel errors might be asynchronously reported at some other API call, so the "
    "stacktrace below might be incorrect.\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
)
# By `cudaError_t`, the words of CUDA 12's `cudaGetErrorString` for those that can occur here.
TEXTS = {
    0: "no error",
    1: "invalid argument",
    2: "out of memory",
    3: "initialization error",
    9: "invalid configuration argument",
    101: "invalid device ordinal",
    400: "invalid resource handle",
    710: "device-side assert triggered",
    716: "misaligned address",
    900: "operation not permitted when stream is capturing",
    901: "operation failed due to a previous error during capture",
    902: "operation would result in a merge of separate capture sequences",
    904: "capturing stream has unjoined work",
    905: "dependency created on uncaptured work in another stream",
    906: "operation would make the legacy stream depend on a capturing blocking stream",
    907: "operation not permitted on an event last recorded in a capturing stream",
    999: "unknown error",
}
UNKNOWN = 999


def code_of(error: Exception) -> int:
    """`AcceleratorError.error_code`."""
    text = str(error).partition("\n")[0].removeprefix("CUDA error: ")
    return next((code for code, known in TEXTS.items() if known == text), UNKNOWN)


def cuda_error(text: str, note: str) -> Exception:
    error = torch.AcceleratorError(f"CUDA error: {text}\n{_ADVICE}")
    vars(error)["_placewise"] = True  # It is no failure of a CPU kernel.
    error.add_note(note)
    return error
