"""Train on the best device in fp16 mixed precision, then test on the CPU, in float32 and int8.

    python examples/digits.py
    PLACEWISE_TRAIN_DEVICE=cpu python examples/digits.py

Needs scikit-learn, for its handwritten digits, and tqdm.
"""

import argparse
import warnings

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import trange

import placewise as pw


def digits():
    """The training and held-out parts of a stratified random split."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(data.target)
    parts = train_test_split(
        range(len(labels)), test_size=0.2, stratify=data.target, random_state=0
    )
    return [TensorDataset(images[part], labels[part]) for part in parts]


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 6 * 6, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def train_epoch(stage, model, optimizer, loader):
    """The epoch's mean loss."""
    model.train()
    total = 0
    for images, labels in stage.batches(loader):
        with stage.autocast():
            loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        stage.backward(loss)
        stage.step(optimizer, max_norm=1.0)
        total += loss.detach()
    return total.item() / len(loader)


@torch.inference_mode()
def accuracy(stage, model, loader):
    model.eval()
    right = sum((model(x).argmax(1) == labels).sum() for x, labels in stage.batches(loader))
    return right.item() / len(loader.dataset)


def with_int8_layers(model):
    """A copy whose linear layers run only on the CPU. Any CPU-only conversion can stand here."""
    engines = torch.backends.quantized
    if engines.engine == "none":  # Arm builds choose none by default.
        engines.engine = "qnnpack"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*deprecated")
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    training, held_out = digits()
    loader, held_out = DataLoader(training, 32, shuffle=True), DataLoader(held_out, 128)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    train = pw.Stage("train", precision="fp16")
    test = pw.Stage("test", device="cpu")
    for stage in (train, test):
        print(f"{stage.name}: device {stage.device}, precision {stage.dtype}")

    with train.using(model, optimizer):
        with trange(epochs, desc="train", unit="epoch") as progress:
            for _ in progress:
                progress.set_postfix(loss=f"{train_epoch(train, model, optimizer, loader):.3f}")
        with test.using(model):
            print(f"float32 accuracy: {accuracy(test, model, held_out):.1%}")
            print(f"int8 accuracy: {accuracy(test, with_int8_layers(model), held_out):.1%}")


if __name__ == "__main__":
    main()
