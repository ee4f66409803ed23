"""A small model under the trainer that the argument names, in half precision on two GPUs."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
        self.computed = set()

    def forward(self, features, labels):
        STREAMS[:] = [torch.cuda.Stream()]
        predictions = self.layers(features)
        self.computed.add(f"{predictions.dtype} on {predictions.device}")
        return {"loss": nn.functional.mse_loss(predictions.float(), labels)}


torch.manual_seed(0)
FEATURES = torch.randn(64, 4)
LABELS = FEATURES.sum(1, keepdim=True)
ROWS = [{"features": x, "labels": y} for x, y in zip(FEATURES, LABELS, strict=True)]
MODEL = Regression()
STREAMS = []  # While the program has one, all that the trainer does is watched for races.
EPOCHS, BATCH, RATE = 8, 8, 0.02


def loss_now():
    device = next(MODEL.parameters()).device
    return nn.functional.mse_loss(MODEL.layers(FEATURES.to(device)).cpu(), LABELS).item()


def report():
    weights = [None, None]
    dist.all_gather_object(weights, nn.utils.parameters_to_vector(MODEL.parameters()).tolist())
    assert weights[0] == weights[1]
    assert loss_now() < FIRST_LOSS / 10
    [computed] = MODEL.computed
    sys.stdout.write(f"rank {dist.get_rank()} trained in {computed} by {dist.get_backend()}\n")


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = MODEL

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=BATCH)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), RATE)

        def on_train_end(self):
            report()

    trainer = lightning.Trainer(
        accelerator="gpu", devices=2, precision="16-mixed", max_epochs=EPOCHS, logger=False
    )
    trainer.fit(Module(), DataLoader(ROWS, BATCH, pin_memory=True))


def accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=True))
    model, optimizer, loader = accelerator.prepare(
        MODEL,
        torch.optim.Adam(MODEL.parameters(), RATE),
        DataLoader(ROWS, BATCH, shuffle=True, pin_memory=True),
    )
    for _ in range(EPOCHS):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert len(accelerator.gather(batch["labels"])) == 2 * BATCH
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    accelerator.load_state("state")
    report()
    accelerator.end_training()


def transformers():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "output",
        fp16=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        report_to="none",
        accelerator_config={"non_blocking": True},
    )
    trainer = Trainer(MODEL, arguments, train_dataset=ROWS, eval_dataset=ROWS)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < FIRST_LOSS / 10
    report()
    dist.destroy_process_group()


FIRST_LOSS = loss_now()
{"lightning": lightning, "accelerate": accelerate, "transformers": transformers}[sys.argv[1]]()
