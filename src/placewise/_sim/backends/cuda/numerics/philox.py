"""CUDA's random numbers. Its generator is Philox4x32-10, whose state is a seed and an offset.

How kernels use the numbers is in cuda/DistributionTemplates.h, ATen/core/TransformationHelper.h
and cuRAND's headers. An operator that is not here draws from the CPU's generator, seeded with the
seed and the offset, and moves the offset on as if it took one number for each element.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from placewise._sim.core.backend import Rows
from placewise._sim.core.call import Call
from placewise._sim.core.machine import current
from placewise._sim.core.placement import tensors_in
from placewise._sim.core.stand_ins import Registry
from placewise._sim.core.torch_private import C, dispatch_depth, undispatched, unseen
from placewise._sim.dispatch import rng
from placewise._sim.dispatch.cpu_kernels import have_values, invoke, store

_STATE = struct.Struct("=QQ")
_WORD = 0xFFFFFFFF
_BLOCK = 256  # threads
_FEW = 512  # Up to this many threads, one Python integer holds a word of each, and is quicker.
_MOST_SLOW = 1 << 13  # Up to this many elements, the CPU's own dropout is quicker.
_CHUNK = 1 << 14  # threads at a time, whose words stay in the processor's cache

ROWS = Rows()


class PhiloxGenerator(rng.GpuGenerator):
    """Once it has loaded a state that placewise 0.1 or 0.2 saved, it has no offset, and goes on
    with the CPU's numbers until it is seeded.
    """

    _seed: int = C.Generator().initial_seed()
    _offset: int | None = 0

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)
        self._seed, self._offset = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed())._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset or 0

    def set_offset(self, offset: int) -> Self:
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        if self._offset is None:
            return super().get_state()
        with unseen():
            saved = bytearray(_STATE.pack(self._seed, self._offset % 2**64))
            return torch.frombuffer(saved, dtype=torch.uint8)

    def set_state(self, new_state: Tensor) -> Self:
        """`set_state` in ATen/cuda/CUDAGeneratorImpl.cpp, which takes a seed alone too."""
        rng.require_on_cpu(new_state)
        with unseen(), undispatched():
            is_bytes = isinstance(new_state, Tensor) and new_state.dtype == torch.uint8
            if is_bytes and new_state.numel() in (_STATE.size // 2, _STATE.size):
                saved = bytes(new_state.flatten().tolist()).ljust(_STATE.size, b"\0")
                seed, offset = _STATE.unpack(saved)
                self.set_offset(offset)._seed = seed
            else:
                super().set_state(new_state)
                self._seed, self._offset = super().initial_seed(), None
        return self

    def draw(self, call: Call, compute: Callable[[], Any]) -> Any:
        """The CPU's kernel checks the call and makes its result, whose values are then replaced."""
        with self._lock:
            if self._offset is None:
                return super().draw(call, compute)
            # Many operators take no generator, so they find its seed in the CPU's.
            host = torch.default_generator if call["generator"] is None else self
            saved = C.Generator.get_state(host)
            try:
                C.Generator.manual_seed(host, hash((self._seed, self._offset)))
                result = compute()
            finally:
                C.Generator.set_state(host, saved)
            stream, tensors = _Stream(self._seed, self._offset), tensors_in([result, call.args])
            sample = _SAMPLERS.get(call.signature.stem.removesuffix("_like"))
            if sample and call.signature.namespace == "aten" and have_values(tensors):
                with undispatched():
                    sample(stream, call, result)
            self._offset += stream.used or _used_by(max(map(Tensor.numel, tensors), default=0))
        return result


def _threads_for(count: int) -> int:
    """`calc_execution_policy`. GPUs agree on a tensor's numbers only up to their own threads."""
    model = current().model
    return min(count + -count % _BLOCK, model.multiprocessors * model.multiprocessor.threads)


def _used_by(count: int, per_step: int = 4) -> int:
    """In each step a thread takes four words, and makes `per_step` numbers of them."""
    return count and 4 * math.ceil(count / (per_step * _threads_for(count)))


def _philox(counter: tuple[Any, ...], seed: int, ones: int) -> tuple[Any, ...]:
    """Ten rounds on four words. Each is a tensor, or an integer with a lane at each of `ones`."""
    (a, b, c, d), low, high, mask = counter, seed & _WORD, seed >> 32, _WORD * ones
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (right >> 32 ^ b ^ low * ones) & mask, (left >> 32 ^ d ^ high * ones) & mask
        b, d = right, left
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return a, b & mask, c, d & mask


class _Stream:
    """The numbers of one operator. `used` is how far it has moved the offset."""

    def __init__(self, seed: int, offset: int) -> None:
        self._seed, self._first = seed, offset // 4
        self.used = 0

    def words(self, step: int, threads: range) -> Tensor:
        """The four words that each of these threads takes in a step, as four rows."""
        high, low = divmod(self._first + step, 1 << 32)
        if len(threads) > _FEW:
            each = torch.arange(threads.start, threads.stop, device="cpu")
            return torch.stack(_philox((each * 0 + low, high, each, 0), self._seed, 1))
        ones = int.from_bytes(struct.pack("<Q", 1) * len(threads), "little")
        lanes = int.from_bytes(struct.pack(f"<{len(threads)}Q", *threads), "little")
        words = _philox((low * ones, high * ones, lanes, 0), self._seed, ones)
        packed = bytearray().join(word.to_bytes(8 * len(threads), "little") for word in words)
        return torch.frombuffer(packed, dtype=torch.int64).view(4, -1)

    def fill(self, out: Tensor, numbers: Callable[[Tensor], Tensor], per_step: int) -> None:
        """`distribution_elementwise_grid_stride_kernel`. `numbers` makes them from `words`."""
        if not (count := out.numel()):
            return
        self.used, width = _used_by(count, per_step), min(count, _threads_for(count))
        ordered = _in_memory_order(out)
        if count == width <= _CHUNK:  # Each thread's first number is all that is needed.
            ordered.copy_(numbers(self.words(0, range(count)))[0].view(ordered.shape))
            return
        values = out.new_empty(self.used // 4, per_step, width)
        for step, rows in enumerate(values):
            for start in range(0, width, _CHUNK):
                threads = range(start, min(start + _CHUNK, width))
                rows[:, start : threads.stop] = numbers(self.words(step, threads))
        ordered.copy_(values.view(-1)[:count].view(ordered.shape))

    def fill_from_uniform(self, out: Tensor, shape: Callable[[Tensor], Tensor]) -> None:
        """`uniform_and_transform`. The numbers are above 0, and may be 1."""
        out = torch.view_as_real(out) if out.is_complex() else out
        wide = out.dtype == torch.float64
        self.fill(out, lambda words: shape(_uniform(words, wide)), 2 if wide else 4)


def _in_memory_order(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _uniform(words: Tensor, wide: bool) -> Tensor:
    if wide:
        return (words[::2] ^ words[1::2] << 21).double().mul_(2**-53).add_(2**-54)
    return words.float().mul_(2**-32).add_(2**-33)


def _normal(uniform: Tensor) -> Tensor:
    """Box and Muller's transform of each pair of rows, the sine first."""
    radius, angle = uniform[::2].log().mul_(-2).sqrt_(), uniform[1::2] * math.tau
    return torch.stack([angle.sin().mul_(radius), angle.cos().mul_(radius)], 1).flatten(0, 1)


# By an operator's stem. One that fills nothing leaves the CPU's numbers.
_SAMPLERS = _sampler = Registry[Callable[[_Stream, Call, Tensor], None]]()


@_sampler("rand")
def _sample_below_one(stream: _Stream, call: Call, out: Tensor) -> None:
    """A number that is rounded to 1 becomes 0."""
    stream.fill_from_uniform(out, lambda uniform: uniform.to(out.dtype.to_real()).frac_())


@_sampler("uniform")
def _sample_uniform(stream: _Stream, call: Call, out: Tensor) -> None:
    low, high = torch.tensor([call["from"], call["to"]], dtype=out.dtype.to_real(), device="cpu")
    span = high - low

    def shape(uniform: Tensor) -> Tensor:
        """The product and the sum are fused, and so round once."""
        values = uniform.double().mul_(span).add_(low).to(uniform.dtype).to(low.dtype)
        return values.masked_fill_(values == high, low)

    stream.fill_from_uniform(out, shape)


@_sampler("randn", "normal", "normal_functional", "log_normal")
def _sample_normal(stream: _Stream, call: Call, out: Tensor) -> None:
    """A mean or a deviation that is a tensor is applied afterwards: DistributionTemplates.h."""
    mean, std = (0, 1) if call["std"] is None else (call["mean"], call["std"])
    later = isinstance(mean, Tensor) or isinstance(std, Tensor)
    scale = (1 if isinstance(std, Tensor) else std) / (math.sqrt(2) if out.is_complex() else 1)

    def shape(uniform: Tensor) -> Tensor:
        values = _normal(uniform).mul_(scale).add_(0 if later else mean)
        return values.exp_() if call.signature.stem == "log_normal" else values

    stream.fill_from_uniform(out, shape)
    if later:
        (out.mul_(std) if isinstance(std, Tensor) else out).add_(mean)


@_sampler("exponential")
def _sample_exponential(stream: _Stream, call: Call, out: Tensor) -> None:
    def shape(uniform: Tensor) -> Tensor:
        below_zero = -torch.finfo(uniform.dtype).eps / 2
        return uniform.log().clamp_(max=below_zero).mul_(-1 / call["lambd"])

    stream.fill_from_uniform(out, shape)


@_sampler("bernoulli")
def _sample_bernoulli(stream: _Stream, call: Call, out: Tensor) -> None:
    """With a tensor of probabilities, each thread serves four neighbours."""
    p = call["p"] if "p" in call.signature.positions else call["self"]
    if not isinstance(p, Tensor):
        stream.fill_from_uniform(out, lambda uniform: uniform < p)
    elif out.numel() and out.is_contiguous() and out.data_ptr() != p.data_ptr():
        threads = range(math.ceil(out.numel() / 4))
        parts = [stream.words(0, threads[at : at + _CHUNK]).T for at in threads[::_CHUNK]]
        uniform = _uniform(torch.cat(parts).view(-1)[: out.numel()], wide=False)
        out.copy_(uniform.view(out.shape) <= (p if out.dtype == torch.float64 else p.float()))
        stream.used = 12


@_sampler("randint", "random")
def _sample_integers(stream: _Stream, call: Call, out: Tensor) -> None:
    """From a range of 2**28 on, a number is made of two words."""
    low, high = call["low"] or call["from"] or 0, call["to" if call["high"] is None else "high"]
    exact = 2 / torch.finfo(out.dtype).eps if out.is_floating_point() else math.inf
    if not isinstance(high, int) or high - low > 2**62 or max(-low, high) > exact:
        return
    span = high - low

    def of_two_words(words: Tensor) -> Tensor:
        half = words[::2] << 31 | words[1::2] >> 1  # It has no sign.
        return (half % span * 2 + (words[1::2] & 1)) % span + low

    if span < 2**28:
        stream.fill(out, lambda words: words % span + low, 4)
    else:
        stream.fill(out, of_two_words, 2)


# Dropout, whose numbers are not CUDA's


def kept(like: Tensor, p: float, generator: torch.Generator | None = None) -> Tensor:
    """Ones and zeros, of which a share of `p` are zeros.

    One draw of 64 bits serves four elements, which is several times quicker than `bernoulli_`.
    """
    draws = like.new_empty(like.numel() // 4 + 1, dtype=torch.int64)
    draws = draws.random_(-(2**63), None, generator=generator).view(torch.int16)
    mask = torch.empty_like(like, dtype=torch.promote_types(like.dtype, torch.float32))
    mask.copy_(draws.as_strided(mask.shape, mask.stride()))
    return mask.ge_(p * 2**16 - 2**15)


@ROWS.computes("native_dropout", when=lambda it: it["input"].numel() > _MOST_SLOW and rng.draws(it))
def _quick_dropout(call: Call) -> Any:
    given, p = call["input"], call["p"]
    coarse = not 2**-10 < p < 1 - 2**-10 or not given.is_floating_point()
    if coarse or call.signature.outputs or not have_values([given]):
        return NotImplemented
    if rng.generator_of(call)._offset is None:
        return NotImplemented
    with undispatched():
        ones = kept(given, p)
        mask = ones.bool()
        results = ones.mul_(given).mul_(1 / (1 - p)).to(given.dtype), mask
    if not dispatch_depth():
        return results
    seen = invoke(call)  # A mode of the program's is to see the operator itself.
    with undispatched():
        return store(seen, results)
