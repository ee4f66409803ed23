from pathlib import Path

import pytest
import torch

import placewise

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "will_it_fit.py"


def peak(build, **options):
    with placewise.simulate(record=True, **options) as simulation:
        model = build().cuda().train()
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = torch.randint(1000, (2, 128)).cuda()
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return simulation.report().peak_memory


def test_a_model_from_its_config_or_from_safetensors_has_the_peak_that_it_has_with_values(tmp_path):
    transformers = pytest.importorskip("transformers")
    llama = transformers.LlamaForCausalLM
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    llama(config).save_pretrained(tmp_path)
    for build in (
        lambda: llama(config),
        lambda: llama.from_pretrained(tmp_path, dtype=torch.bfloat16),
        lambda: llama.from_pretrained(tmp_path, device_map="cuda"),
    ):
        assert peak(build, values=False) == peak(build)


def test_the_example_fits_once_it_is_changed(placewise_run):
    pytest.importorskip("transformers")
    command = ["--no-values", "--model", "H100", EXAMPLE]
    assert "torch.OutOfMemoryError" in placewise_run(*command).stderr
    changed = placewise_run(*command, "--checkpointing")
    assert changed.returncode == 0, changed.stderr
    assert "GiB left" in changed.stderr
