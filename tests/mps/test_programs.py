"""Unchanged programs on a simulated Mac, from the shell and from pytest."""

import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"

# Each trainer picks the device itself, and must learn its one batch.
TRAINERS = """
import lightning
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

NAME, MPS = "distilbert/distilgpt2", torch.device("mps:0")
rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8) + row) for row in range(2)]


def load():
    return AutoModelForCausalLM.from_pretrained(NAME).train()


arguments = TrainingArguments("out", max_steps=3, logging_steps=1, save_strategy="no", report_to=[])
trainer = Trainer(load(), arguments, train_dataset=rows)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
assert trainer.model.device == MPS and losses[-1] < losses[0], losses
assert trainer.model.eval().generate(rows[0]["labels"][None].to(MPS), max_new_tokens=2).is_mps


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = load(), []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


module = Module()
trainer = lightning.Trainer(max_steps=3, logger=False, enable_checkpointing=False)
trainer.fit(module, torch.utils.data.DataLoader(rows, 2))
assert module.losses[0].device == MPS and module.losses[-1] < module.losses[0], module.losses
"""


def test_digits(placewise_run):
    pytest.importorskip("sklearn")
    done = placewise_run("--device", "mps", EXAMPLES / "digits.py")
    assert done.returncode == 0, done.stderr
    assert "train: device mps:0, precision torch.float16" in done.stdout
    scores = re.findall(r"accuracy: ([\d.]+)%", done.stdout)
    assert len(scores) == 2 and min(map(float, scores)) >= 97


def test_distilgpt2_under_hugging_face_and_lightning(placewise_run):
    pytest.importorskip("transformers")
    pytest.importorskip("lightning")
    done = placewise_run("--device", "mps", "-c", TRAINERS)
    assert done.returncode == 0, done.stderr


def test_a_program_turns_the_fallback_on_before_it_imports_torch(placewise_run, tmp_path):
    program = (
        "import os; os.environ['PYTORCH_ENABLE_MPS_FALLBACK'] = '1'\n"
        "import torch; torch.linalg.eig(torch.eye(2, device='mps'))"
    )
    done = placewise_run("--device", "mps", "--report", "report.json", "-c", program)
    assert done.returncode == 0 and "will fall back to run on the CPU" in done.stderr
    [copies] = json.loads((tmp_path / "report.json").read_text())["transfers"]
    assert (copies["bytes_to_cpu"], copies["bytes_to_gpu"]) == (16, 48)
