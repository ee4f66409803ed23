"""Two AdamW steps of a Llama of 8 billion parameters. Size it on a laptop:

placewise run --no-values --model H100 examples/will_it_fit.py  # out of memory
placewise run --no-values --model H100 examples/will_it_fit.py --checkpointing
placewise run --ranks 64 --model H100 examples/will_it_fit.py --checkpointing --size 70B
"""

import argparse
import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM

# Layers, width, the MLP's width and heads.
SIZES = {"8B": (32, 4096, 14336, 32), "70B": (80, 8192, 28672, 64)}
VOCABULARY, TOKENS = 128256, 4096


def llama(size):
    layers, width, mlp_width, heads = SIZES[size]
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        num_key_value_heads=8,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def sharded(model):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=str.upper, choices=SIZES, default="8B")
    parser.add_argument("--batch", type=int, default=2, help="sequences for each GPU")
    parser.add_argument("--checkpointing", action="store_true", help="compute activations twice")
    arguments = parser.parse_args()

    model = llama(arguments.size)
    if arguments.checkpointing:
        model.gradient_checkpointing_enable()
    model = sharded(model) if "RANK" in os.environ else model.to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(2):
        tokens = torch.randint(VOCABULARY, (arguments.batch, TOKENS)).cuda()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
