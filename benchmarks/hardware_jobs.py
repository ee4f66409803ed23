"""The work that hardware.py measures. Each row builds its tensors, and gives a function to run.

Every second job is held out: no constant of the simulator may be fitted to it.
"""

from functools import partial

import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn

BF16, FP16 = torch.bfloat16, torch.float16


def training(model, loss, autocast=None, **options):
    optimizer = torch.optim.AdamW(model.train().parameters(), **options)

    def step():
        with torch.autocast("cuda", autocast, enabled=bool(autocast)):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def text(kind, config, batch, length, dtype=None, autocast=None, checkpoints=False, **options):
    model = getattr(hf, f"AutoModelFor{kind}").from_config(config).to(dtype)
    if checkpoints:
        model.gradient_checkpointing_enable()
    tokens = torch.randint(1000, (batch, length))
    return training(model, lambda: model(tokens, labels=tokens).loss, autocast, **options)


def llama(width=2048, layers=16, heads=32, groups=8, inner=8192, words=128256, **options):
    sizes = {"hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    counts = {"num_attention_heads": heads, "num_key_value_heads": groups}
    return hf.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes, **counts, **options)


def reading(config, batch, length):
    model = hf.AutoModel.from_config(config).to(BF16).eval()
    return partial(torch.no_grad()(model), torch.randint(1000, (batch, length)))


def images(name, batch, autocast=None, last=False, trains=True):
    layout = torch.channels_last if last else torch.contiguous_format
    model = torchvision.models.get_model(name).to(memory_format=layout)
    given = torch.randn(batch, 3, 224, 224).contiguous(memory_format=layout)
    if not trains:
        return partial(torch.no_grad()(model.half().eval()), given.half())
    labels = torch.randint(1000, (batch,))
    return training(model, lambda: F.cross_entropy(model(given), labels), autocast)


def recurrent(layer, batch, length, width):
    model, given = layer(width, width, 2), torch.randn(length, batch, width)
    return training(model, lambda: model(given)[0].square().mean())


def perceptron(batch, width):
    model = nn.Sequential(*(it for _ in range(6) for it in (nn.Linear(width, width), nn.GELU())))
    given = torch.randn(batch, width)
    return training(model, lambda: F.mse_loss(model(given), given))


causal, masked = partial(text, "CausalLM"), partial(text, "MaskedLM")
seq2seq = partial(text, "Seq2SeqLM")
JOBS = {
    "GPT-2, autocast": lambda: causal(hf.GPT2Config(), 16, 1024, autocast=BF16),
    "GPT-2 medium, autocast": lambda: causal(
        hf.GPT2Config(n_embd=1024, n_layer=24, n_head=16), 8, 1024, autocast=FP16, fused=True
    ),
    "BERT, float32": lambda: masked(hf.BertConfig(), 16, 512),
    "GPT-2, float32": lambda: causal(hf.GPT2Config(), 8, 512),
    "BERT, autocast": lambda: masked(hf.BertConfig(), 64, 512, autocast=BF16),
    "DistilBERT, autocast": lambda: masked(hf.DistilBertConfig(), 128, 256, autocast=FP16),
    "Llama 1B, bfloat16": lambda: causal(llama(), 4, 2048, BF16),
    "Llama 3B, bfloat16": lambda: causal(llama(3072, 28, 24), 1, 4096, BF16, fused=True),
    "Llama 8B in part, checkpoints": lambda: causal(
        llama(4096, 8, inner=14336), 1, 8192, BF16, checkpoints=True
    ),
    "Llama 1B, autocast, checkpoints": lambda: causal(llama(), 2, 4096, None, BF16, True),
    "Llama 1B, eager attention": lambda: causal(llama(attn_implementation="eager"), 4, 1024, BF16),
    "T5 small, autocast": lambda: seq2seq(
        hf.T5Config(decoder_start_token_id=0), 32, 512, autocast=BF16
    ),
    "BERT, small batch": lambda: masked(hf.BertConfig(), 4, 128, autocast=BF16),
    "GPT-2, small batch": lambda: causal(hf.GPT2Config(), 2, 128),
    "Llama 1B, inference": lambda: reading(llama(), 8, 2048),
    "BERT, inference": lambda: reading(hf.BertConfig(), 128, 512),
    "Llama 1B, eight tokens": lambda: reading(llama(), 1, 8),
    "BERT, eight tokens": lambda: reading(hf.BertConfig(), 1, 8),
    "ResNet-50, float32": lambda: images("resnet50", 128),
    "ResNet-18, float32": lambda: images("resnet18", 256),
    "ResNet-50, autocast": lambda: images("resnet50", 256, FP16),
    "DenseNet-121, autocast": lambda: images("densenet121", 128, BF16),
    "ResNet-50, channels last": lambda: images("resnet50", 256, BF16, last=True),
    "RegNet, channels last": lambda: images("regnet_y_3_2gf", 128, FP16, last=True),
    "MobileNet v2, autocast": lambda: images("mobilenet_v2", 256, FP16),
    "EfficientNet B0, autocast": lambda: images("efficientnet_b0", 256, BF16),
    "ViT-B, autocast": lambda: images("vit_b_16", 128, BF16),
    "Swin-T, autocast": lambda: images("swin_t", 128, BF16),
    "ConvNeXt-T, autocast": lambda: images("convnext_tiny", 128, BF16),
    "VGG-16, autocast": lambda: images("vgg16", 128, FP16),
    "ResNet-50, inference": lambda: images("resnet50", 256, trains=False),
    "ResNeXt-50, inference": lambda: images("resnext50_32x4d", 256, last=True, trains=False),
    "LSTM": lambda: recurrent(nn.LSTM, 128, 256, 1024),
    "LSTM, narrow": lambda: recurrent(nn.LSTM, 64, 128, 512),
    "GRU": lambda: recurrent(nn.GRU, 128, 128, 1024),
    "GRU, narrow": lambda: recurrent(nn.GRU, 64, 64, 256),
    "perceptron, tiny": lambda: perceptron(64, 128),
    "perceptron, wide": lambda: perceptron(8192, 4096),
}


# Single operators, on tensors of 64 Mi elements


def operator(function, dtype, trains, shape=(16384, 4096)):
    given = torch.randn(shape, dtype=dtype, requires_grad=trains)
    function = function() if isinstance(function, partial) else function
    if not trains:
        return partial(function, given)
    gradient = torch.ones_like(function(given))
    return lambda: torch.autograd.grad(function(given), given, gradient)


def with_indices(function, count=16384, most=4096):
    return partial(lambda: partial(function, indices=torch.randint(most, (count,))))


PICTURES, HEADS = (64, 256, 64, 64), (8, 32, 2048, 128)
attend = F.scaled_dot_product_attention
FUNCTIONS = {
    "gelu": F.gelu,
    "broadcast product": lambda x: x * x.detach()[0],
    "cast": lambda x: x.to(BF16 if x.dtype == torch.float32 else torch.float32),
    "transposed copy": lambda x: x.T.contiguous(),
    "cat": lambda x: torch.cat([x, x], 1),
    "dropout": F.dropout,
    "softmax": lambda x: x.softmax(1),
    "softmax of columns": lambda x: x.softmax(0),
    "long log_softmax": lambda x: x.view(512, -1).log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, [4096], x.detach()[0], x.detach()[1]),
    "rms_norm": lambda x: F.rms_norm(x, [4096], x.detach()[0]),
    "sum": torch.sum,
    "sum of columns": lambda x: x.sum(0),
    "var": lambda x: x.var(1),
    "norm": lambda x: x.norm(dim=1),
    "max": lambda x: x.max(1).values,
    "logsumexp": lambda x: x.logsumexp(1),
    "cumsum": lambda x: x.cumsum(1),
    "sort": lambda x: x.sort().values,
    "long sort": lambda x: x.view(512, -1).sort().values,
    "flat sort": lambda x: x.view(-1).sort().values,
    "topk": lambda x: x.topk(50).values,
    "median": lambda x: x.median(1).values,
    "mse_loss": lambda x: F.mse_loss(x, x.detach()),
    "l1_loss": lambda x: F.l1_loss(x, x.detach()),
    "huber_loss": lambda x: F.huber_loss(x, x.detach()),
    "smooth_l1_loss": lambda x: F.smooth_l1_loss(x, x.detach()),
    "loss of logits": lambda x: F.binary_cross_entropy_with_logits(x, x.detach()),
    "logsigmoid": F.logsigmoid,
    "cross_entropy": with_indices(lambda x, indices: F.cross_entropy(x, indices)),
    "embedding": with_indices(lambda x, indices: F.embedding(indices, x)),
    "index": with_indices(lambda x, indices: x[indices]),
    "index_add": with_indices(lambda x, indices: x.index_add(0, indices, x)),
    "gather": with_indices(lambda x, indices: x.gather(0, indices[:, None].expand_as(x))),
    "pad": lambda x: F.pad(x, (1, 1)),
    "roll": lambda x: x.roll((1, 1), (0, 1)),
    "product": lambda x: x @ x.detach()[:4096],
    "batch_norm": lambda x: F.batch_norm(x.view(PICTURES), None, None, training=True),
    "group_norm": lambda x: F.group_norm(x.view(PICTURES), 32),
    "instance_norm": lambda x: F.instance_norm(x.view(PICTURES)),
    "max_pool2d": lambda x: F.max_pool2d(x.view(PICTURES), 3, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x.view(PICTURES), 7),
    "nearest resizing": lambda x: F.interpolate(x.view(PICTURES), scale_factor=2),
    "bilinear resizing": lambda x: F.interpolate(x.view(PICTURES), 128, mode="bilinear"),
    "causal attention": lambda x: attend(*[x.view(HEADS)] * 3, is_causal=True),
    "narrow attention": lambda x: attend(*[x.view(64, 32, 512, 64)] * 3),
    "attention with dropout": lambda x: attend(*[x.view(64, 32, 512, 64)] * 3, dropout_p=0.1),
    "attention with a mask": lambda x: attend(*[x.view(HEADS)] * 3, x.detach()[:2048, :2048] > 0),
}
FLOAT32_ONLY = {
    "rfft": torch.fft.rfft,
    "cdist": lambda x: torch.cdist(x[:4096], x[:4096]),
}
FORWARD_ONLY = {
    "multinomial": lambda x: x.abs().multinomial(1),
    "argmax": lambda x: x.argmax(1),
    "randn_like": torch.randn_like,
}
OPERATORS = {
    f"{name}, {str(dtype)[6:]}{', trained' * trains}": partial(operator, function, dtype, trains)
    for name, function in (FUNCTIONS | FLOAT32_ONLY | FORWARD_ONLY).items()
    for dtype in (torch.float32, BF16)[: 2 - (name in FLOAT32_ONLY)]
    for trains in (False, True)[: 2 - (name in FORWARD_ONLY)]
}

ROWS = {
    **{f"operator {name}": build for name, build in OPERATORS.items()},
    **{f"{('fitted', 'held-out')[n % 2]} {name}": JOBS[name] for n, name in enumerate(JOBS)},
}
