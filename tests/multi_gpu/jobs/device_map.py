"""A language model spread over two GPUs by Hugging Face's `device_map`."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=4, num_attention_heads=2
)
AutoModelForCausalLM.from_config(config).save_pretrained("model")
on_cpu = AutoModelForCausalLM.from_pretrained("model")
tokens = torch.tensor([[1, 5, 9, 4]])
generation = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
on_cpu(tokens, labels=tokens).loss.backward()

by_hand = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
by_hand |= {f"model.layers.{layer}": layer // 2 for layer in range(4)}
for device_map in ("auto", by_hand):
    model = AutoModelForCausalLM.from_pretrained("model", device_map=device_map)
    model(tokens.cuda(), labels=tokens.cuda()).loss.backward()
    for parameter, expected in zip(model.parameters(), on_cpu.parameters(), strict=True):
        assert parameter.grad.device == parameter.device
        torch.testing.assert_close(parameter.grad.cpu(), expected.grad)
    text = model.generate(tokens.cuda(), **generation)
    assert text.tolist() == on_cpu.generate(tokens, **generation).tolist()
    print("spread over", *sorted({str(parameter.device) for parameter in model.parameters()}))
