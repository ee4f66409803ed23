"""Waiting for the program to import a module, and explaining imports that fail.

Every child Python loads this file by itself, with or without placewise, so it imports only what
is built into the interpreter.
"""

from __future__ import annotations

import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PLAIN = "Size or run the job with the plain PyTorch layers that it replaces."
# Packages whose compiled CUDA code cannot run on a simulated GPU, and what to do instead.
_CANNOT_RUN = {
    "flash_attn": "placewise has a stand-in for its attention functions, bert_padding and "
    "apply_rotary_emb: `placewise size` uses it, and --flash-attn asks for it elsewhere.",
    "vllm": "It takes a fixed share of the GPU, so size the model with transformers instead.",
    "xformers": "torch's scaled_dot_product_attention has the same kernels.",
    **dict.fromkeys(("apex", "amp_C", "transformer_engine", "mamba_ssm", "causal_conv1d"), _PLAIN),
    **dict.fromkeys(("flash_attn_interface", "flashinfer", "sageattention", "unsloth"), _PLAIN),
    **dict.fromkeys(("cupy", "pycuda", "tensorrt", "nvidia"), "Leave that part of the job out."),
}


def explain_failed_imports() -> None:
    """If the program dies for want of compiled CUDA code, its error says what can be done."""
    earlier = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if isinstance(error, ImportError | OSError):
            name = (getattr(error, "name", None) or "").partition(".")[0]
            name = "flash_attn" if "FlashAttention2" in str(error) else name
            if name in _CANNOT_RUN:
                error.add_note(f"placewise: {name} needs a real GPU. {_CANNOT_RUN[name]}")
            elif name == "triton":
                error.add_note("placewise: install triton; its kernels run on simulated GPUs.")
            elif "libcu" in str(error) or "libnvidia" in str(error):
                error.add_note(f"placewise: compiled CUDA code needs a real GPU. {_PLAIN}")
        earlier(kind, error, traceback)

    if sys.version_info >= (3, 11):  # noqa: UP036  Any Python may load this file.
        sys.excepthook = excepthook


def when_imported(name: str, callback: Callable[[], None]) -> Callable[[], None]:
    """Call back right after the import of `name`, or now if it is imported. Returns a canceller."""
    watch = _Watch(name, callback)
    module = sys.modules.get(name)
    is_running = getattr(getattr(module, "__spec__", None), "_initializing", False)
    if module is None or is_running:
        sys.meta_path.insert(0, watch)
        if is_running:  # As when `import safetensors.torch` imports torch, which starts a run.
            watch.follow(sys.modules[name].__spec__)
    else:
        callback()
    return watch.cancel


def _found_by(finders: Sequence[Any], name: str, *where: Any) -> ModuleSpec | None:
    specs = (it.find_spec(name, *where) for it in finders if hasattr(it, "find_spec"))
    return next(filter(None, specs), None)


class _Watch:
    """A finder that lets the others find the module, and sees the end of its import."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (self._name, name) == ("torch", "flash_attn") and "torch" not in sys.modules:
            __import__("torch")  # The simulation starts, and may have a stand-in for the package.
            return _found_by(sys.meta_path, name, path, target)
        if name != self._name or self not in sys.meta_path:
            return None
        spec = _found_by(sys.meta_path[sys.meta_path.index(self) + 1 :], name, path, target)
        if spec is not None and spec.loader is not None:
            spec.loader = _LoaderThen(spec.loader, self._fire)  # type: ignore[assignment]
        return spec

    def follow(self, spec: Any) -> None:
        """Call back when an import that has begun is over. `importlib` then clears a flag."""
        name, fire = self._name, self._fire

        class Finishing(type(spec)):  # type: ignore[misc]
            def __setattr__(self, key: str, value: object) -> None:
                super().__setattr__(key, value)
                if key == "_initializing" and not value and name in sys.modules:
                    fire()

        spec.__class__ = Finishing

    def _fire(self) -> None:
        if self in sys.meta_path:
            self.cancel()
            self._callback()

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


class _LoaderThen:
    """Stands in for a loader until the module runs, so that the module never sees it."""

    def __init__(self, loader: Loader, then: Callable[[], None]) -> None:
        self._loader = loader
        self._then = then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        # torch's import makes half a million objects and almost no garbage. Not searching them
        # again and again saves about as much time as the simulator takes to load.
        pause = module.__name__ == "torch" and gc.isenabled() and not gc.get_freeze_count()
        try:
            if pause:
                gc.disable()
            self._loader.exec_module(module)
            self._then()
        finally:
            if pause:
                gc.freeze()
                gc.unfreeze()  # They are now in the oldest generation.
                gc.enable()
