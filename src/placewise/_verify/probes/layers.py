"""Layers, losses and other functions with a rule of their own."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from . import Probes
from ._operands import cpu, each, gpu, gpu1

_RECURRENT = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}


def _batch_norm(values: Tensor, mean: Tensor) -> Tensor:
    return F.batch_norm(values, mean, gpu(2), gpu(2), gpu(2))


def _with_cpu_hidden_state(layer: type[nn.RNN]) -> object:
    hidden = (cpu(1, 1, 2), cpu(1, 1, 2)) if issubclass(layer, nn.LSTM) else cpu(1, 1, 2)
    return layer(2, 2).to(0)(gpu(3, 1, 2), hidden)


def _ctc_loss(targets: Tensor, lengths: Tensor) -> Tensor:
    return F.ctc_loss(gpu(3, 1, 2), targets.long(), lengths.long() * 3, lengths.long())


def _attention(query: Tensor, key: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(query, key, query, mask)


PROBES: Probes = {
    "conv": lambda: F.conv2d(gpu(1, 2, 4, 4), gpu(2, 2, 3, 3), gpu(2)),
    "conv_cpu_weight": lambda: F.conv2d(gpu(1, 2, 4, 4), cpu(2, 2, 3, 3)),
    "conv_cpu_bias": lambda: F.conv2d(gpu(1, 2, 4, 4), gpu(2, 2, 3, 3), cpu(2)),
    "conv_other_dtype": lambda: F.conv2d(gpu(1, 2, 4, 4).half(), gpu(2, 2, 3, 3)),
    "conv_two_gpus": lambda: F.conv2d(gpu(1, 2, 4, 4), gpu1(2, 2, 3, 3)),
    "conv_depthwise_cpu_weight": lambda: F.conv2d(gpu(1, 2, 4, 4), cpu(2, 1, 3, 3), groups=2),
    "conv_cpu_batch": lambda: F.conv2d(cpu(2, 2, 4, 4), gpu(2, 2, 3, 3)),
    "conv_cpu_small_input": lambda: F.conv2d(cpu(1, 2, 4, 4), gpu(2, 2, 3, 3)),
    "batch_norm": lambda: _batch_norm(gpu(2, 2, 2), gpu(2)),
    "batch_norm_3d_cpu_mean": lambda: _batch_norm(gpu(2, 2, 2), cpu(2)),
    "batch_norm_2d_cpu_mean": lambda: _batch_norm(gpu(2, 2), cpu(2)),
    "batch_norm_cpu_input": lambda: _batch_norm(cpu(2, 2, 2), gpu(2)),
    "layer_norm": lambda: F.layer_norm(gpu(2, 2), [2], gpu(2)),
    "layer_norm_cpu_weight": lambda: F.layer_norm(gpu(2, 2), [2], cpu(2)),
    "group_norm": lambda: F.group_norm(gpu(2, 2), 1, gpu(2)),
    "group_norm_cpu_weight": lambda: F.group_norm(gpu(2, 2), 1, cpu(2)),
    "nll_loss": lambda: F.nll_loss(gpu(2, 2), gpu(2).long(), gpu(2)),
    "nll_loss_cpu_target": lambda: F.nll_loss(gpu(2, 2), cpu(2).long()),
    "nll_loss_cpu_weight": lambda: F.nll_loss(gpu(2, 2), gpu(2).long(), cpu(2)),
    "embedding": lambda: F.embedding(gpu(2).long(), gpu(2, 2)),
    "embedding_cpu_indices": lambda: F.embedding(cpu(2).long(), gpu(2, 2)),
    "embedding_bag": lambda: F.embedding_bag(gpu(2, 2).long(), gpu(2, 2)),
    "embedding_bag_cpu_indices": lambda: F.embedding_bag(cpu(2, 2).long(), gpu(2, 2)),
    **each(_RECURRENT, "on_gpu", lambda layer: layer(2, 2).to(0)(gpu(3, 1, 2))[0]),
    **each(_RECURRENT, "cpu_parameters", lambda layer: layer(2, 2)(gpu(3, 1, 2))),
    **each(_RECURRENT, "cpu_input", lambda layer: layer(2, 2).to(0)(cpu(3, 1, 2))),
    **each(_RECURRENT, "cpu_hidden_state", _with_cpu_hidden_state),
    "pack_cpu_lengths": lambda: pack_padded_sequence(gpu(2, 1, 2), cpu(1).long())[:2],
    "pack_gpu_lengths": lambda: pack_padded_sequence(gpu(2, 1, 2), gpu(1).long()),
    "packed_gpu_batch_sizes": lambda: PackedSequence(gpu(1, 2), gpu(1).long()),
    "ctc_loss_cpu_lengths": lambda: _ctc_loss(gpu(1, 1), cpu(1)),
    "ctc_loss_gpu_lengths": lambda: _ctc_loss(gpu(1, 1), gpu(1)),
    "ctc_loss_cpu_targets": lambda: _ctc_loss(cpu(1, 1), cpu(1)),
    "attention": lambda: _attention(gpu(1, 1, 2, 8), gpu(1, 1, 2, 8), gpu(2, 2)),
    "attention_cpu_key": lambda: _attention(gpu(1, 1, 2, 8), cpu(1, 1, 2, 8)),
    "attention_two_gpus": lambda: _attention(gpu(1, 1, 2, 8), gpu1(1, 1, 2, 8)),
    "attention_cpu_mask": lambda: _attention(gpu(1, 1, 2, 8), gpu(1, 1, 2, 8), cpu(2, 2)),
    "stft": lambda: torch.stft(gpu(16), 4, window=gpu(4), return_complex=True),
    "stft_cpu_window": lambda: torch.stft(gpu(16), 4, window=cpu(4), return_complex=True),
}
