"""Libraries without values. A model of transformers needs no weights, its generation skips to the
end, and DeepSpeed's Adam needs no compiled kernel.
"""

import contextlib
import copy
import json
import os
import sys
import tempfile
from types import SimpleNamespace
from typing import Any

import torch

from placewise._dry_run.replacing import replace_everywhere
from placewise._sim.core.frames import outwards
from placewise._sim.core.machine import current, not_simulated
from placewise._sim.core.stand_ins import TorchPatches

from . import memory, saving

_LFS_POINTER = b"version https://git-lfs"
_TOKENS_AT_EACH_END = 3
# The arguments of a generation that have an entry for each token so far, by `is_encoder_decoder`.
_BY_TOKEN = {
    False: ("attention_mask", "position_ids", "token_type_ids"),
    True: ("decoder_attention_mask", "decoder_position_ids"),
}

_folders = contextlib.ExitStack()  # of stand-ins for weights


def install(patches: TorchPatches) -> None:
    patches.on_undo(_folders.close)
    handlers: dict[str, Any] = {
        "transformers.modeling_utils:_get_resolved_checkpoint_files": _find_weights,
        "deepspeed.ops.op_builder.builder:OpBuilder.load": _load_deepspeed_kernels,
        "transformers.generation.utils:GenerationMixin._sample": _generate,
    }
    replace_everywhere(patches, handlers)


def _load_deepspeed_kernels(original: Any, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Those of Adam change tensors in place, and allocate nothing."""
    if current().options.values:
        return original(builder, *args, **kwargs)
    if builder.name not in ("fused_adam", "cpu_adam"):
        raise not_simulated(f"DeepSpeed's compiled {builder.name}", "Size the job without it.")
    current().stand_ins.add(f"DeepSpeed's {builder.name} kernel was left out")
    names = "multi_tensor_adam create_adam adam_update destroy_adam".split()
    return SimpleNamespace(**dict.fromkeys(names, lambda *_: None))


def _find_weights(original: Any, /, **kwargs: Any) -> Any:
    """Weights that are at hand are used. None are downloaded."""
    name = kwargs["pretrained_model_name_or_path"]
    if current().options.values or name is None or kwargs.get("gguf_file"):
        return original(**kwargs)
    offline: dict[str, Any] = {"local_files_only": True, "force_download": False}
    if "download_kwargs" in kwargs:
        offline = {"download_kwargs": kwargs["download_kwargs"] | offline}
    try:
        files, index = original(**kwargs | offline)
        if all(map(_has_weights, files)):
            return files, index
    except OSError:
        pass
    caller = next(it for it in outwards(sys._getframe()) if it.f_code.co_name == "from_pretrained")
    current().stand_ins.add(f"the weights of {name} are not at hand, so its config gave the shapes")
    return [_stand_in_file(caller.f_locals)], None


def _has_weights(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_LFS_POINTER)) != _LFS_POINTER


def _stand_in_file(loading: dict[str, Any]) -> str:
    """The model's own checkpoint, as a run without values would save it."""
    from safetensors.torch import save_file

    config, quantizer = copy.deepcopy(loading["config"]), loading.get("hf_quantizer")
    if quantizer is not None and quantizer.pre_quantized:
        if quantizer.quantization_config.quant_method != "bitsandbytes":
            what = "a quantized checkpoint whose weights are not at hand"
            raise not_simulated(what, "Download it, since its config does not give the shapes.")
        quantizer.pre_quantized = False
    with torch.device("meta"):
        model = loading["cls"](config, *loading["model_args"], **loading["model_kwargs"])
    # A checkpoint has a tied weight under its first name only.
    names = {id(it): name for name, it in reversed(model.state_dict(keep_vars=True).items())}
    weights = {name: it for name, it in model.state_dict().items() if name in names.values()}
    dtype = getattr(config, "dtype", None) or torch.float32
    empties = {
        name: torch.empty(0, dtype=dtype if it.is_floating_point() else it.dtype, device="cpu")
        for name, it in weights.items()
    }
    shapes = json.dumps({name: it.shape for name, it in weights.items()})
    folder = _folders.enter_context(tempfile.TemporaryDirectory(prefix="placewise-"))
    path = os.path.join(folder, "model.safetensors")
    save_file(empties, path, {"format": "pt", saving.SHAPES: shapes})
    return path


def _generate(original: Any, model: Any, /, input_ids: torch.Tensor, **kwargs: Any) -> Any:
    """Generate the first tokens and the last, and fill the cache for those between."""
    from transformers import MaxLengthCriteria

    config, criteria = kwargs["generation_config"], kwargs["stopping_criteria"]
    cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))
    cache = getattr(cache, "self_attention_cache", cache)
    first, last = input_ids.size(1) + _TOKENS_AT_EACH_END, config.max_length - _TOKENS_AT_EACH_END
    if last <= first or not _can_skip(model, cache, kwargs):
        return original(model, input_ids, **kwargs)
    briefly = type(criteria)([MaxLengthCriteria(first), *criteria])
    start = original(model, input_ids, **kwargs | {"stopping_criteria": briefly, "streamer": None})
    tokens = getattr(start, "sequences", start)
    skipped = last - tokens.size(1)
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            cache.update(*(_repeated(it, -2, skipped) for it in (layer.keys, layer.values)), number)

    def lengthened(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor, _repeated(tensor, -1, last - tensor.size(-1))], -1)

    for name in _BY_TOKEN[model.config.is_encoder_decoder]:
        if kwargs.get(name) is not None:
            longer = lengthened(kwargs[name])
            if name.endswith("position_ids"):
                longer[..., input_ids.size(1) :] += torch.arange(
                    1, 1 + last - input_ids.size(1), device=longer.device
                )
            kwargs[name] = longer
    config = kwargs["generation_config"] = copy.copy(config)
    config._mask_length = last
    return original(model, lengthened(tokens), **kwargs)


def _can_skip(model: Any, cache: Any, kwargs: dict[str, Any]) -> bool:
    """Not for a model with values, one that reads images, or outputs that are kept by token."""
    config, lists = kwargs["generation_config"], ("scores", "logits", "attentions", "hidden_states")
    known = (*_BY_TOKEN[False], *_BY_TOKEN[True], "cache_position")
    return (
        hasattr(model, "_prefill")
        and hasattr(cache, "layers")
        and not current().options.values
        and not any(getattr(config, f"output_{name}") for name in lists)
        and not any(torch.is_tensor(it) and name not in known for name, it in kwargs.items())
        and not kwargs.get("mm_encoder_outputs")
        and any(it.numel() >= memory.LARGE for it in model.parameters())
    )


def _repeated(tensor: torch.Tensor, dim: int, times: int) -> torch.Tensor:
    """A view that has the last entry along `dim` so many times."""
    shape = list(tensor.shape)
    shape[dim] = times
    return tensor.narrow(dim, -1, 1).expand(shape)
