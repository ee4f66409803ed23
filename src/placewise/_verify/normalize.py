"""Taking out of an error's text what depends on the release, the driver or the machine."""

import re

_SIZE = r"[\d.]+ (?:bytes|[KMG]iB)"
_REWRITES = [
    (r"\n(?:Exception raised from|C\+\+ CapturedTraceback).*", ""),
    (r"^(CUDA error: [^\n]*).*", r"\1"),
    (r"^(Could not run '[^']+' with arguments from the '\w+' backend\.).*", r"\1"),
    (rf"^(CUDA out of memory\. Tried to allocate {_SIZE}\. GPU \d+ has a total capacity).*", r"\1"),
    (r"^.*INTERNAL ASSERT FAILED.*please report a bug to PyTorch\. ", "INTERNAL ASSERT FAILED. "),
    (r"^(The operator '[^']+' is not currently implemented for the MPS device\.).*", r"\1"),
    (r"^.*(NestedTensorImpl storage must be)", r"\1"),
    (r"^(Invalid buffer size: [\d.]+ G)i?B", r"\1iB"),
    (r"device_count\(\) is \d+", "device_count() is N"),
    (r"\b([A-Za-z]+Backward)\d+\b", r"\1"),
    (r"\b0x[0-9a-f]+\b", "0x"),
]


def normalised(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.DOTALL)
    return text.strip()
