"""Hugging Face's libraries, unchanged, with a real model."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# In a process of its own, since the libraries remember whether they saw a GPU when imported.
PROGRAM = """
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, pipeline

NAME, GPU = "distilbert/distilgpt2", torch.device("cuda:0")
weights = load_file(hf_hub_download(NAME, "model.safetensors"), device="cuda")
assert {weight.device for weight in weights.values()} == {GPU}

prompt = AutoTokenizer.from_pretrained(NAME)("The capital of", return_tensors="pt")
greedy = {"max_new_tokens": 3, "do_sample": False}
expected = AutoModelForCausalLM.from_pretrained(NAME).generate(**prompt, **greedy)
model = AutoModelForCausalLM.from_pretrained(NAME, device_map="auto")
prompt = prompt.to(GPU)
for options in ({}, {"cache_implementation": "static"}, {"cache_implementation": "offloaded"}):
    tokens = model.generate(**prompt, **greedy, **options)
    assert tokens.device == GPU and tokens.tolist() == expected.tolist()
assert model.generate(**prompt, max_new_tokens=2, do_sample=True, num_beams=2).device == GPU

generator = pipeline("text-generation", NAME, device=0)
assert generator.model.device == GPU
assert generator("Hello", **greedy)[0]["generated_text"].startswith("Hello")


def trained(resume):
    arguments = TrainingArguments(
        "out", tf32=True, max_steps=2, save_steps=1, per_device_train_batch_size=2, report_to=[]
    )
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8) + row) for row in range(4)]
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(NAME), arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.model.device == GPU
    return trainer.model.state_dict()


torch.testing.assert_close(trained(None), trained("out/checkpoint-1"), rtol=0, atol=0)
"""


def test_loading_generating_and_a_run_that_resumes(tmp_path):
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "placewise", "run", "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.endswith("operations used a simulated GPU\n")
