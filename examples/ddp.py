"""Train the digits model under any launcher, or none, and show that the ranks agree.

python examples/ddp.py
torchrun --nproc-per-node 2 examples/ddp.py
mpirun -n 2 python examples/ddp.py
srun -n 2 python examples/ddp.py
"""

import argparse
import sys

import torch
import torch.distributed as dist
from digits import accuracy, digits, network, train_epoch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import placewise as pw


def ranks_agree(model, world):
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    everyone = [torch.empty_like(weights) for _ in range(world.size)]
    dist.all_gather(everyone, weights)
    return all(torch.equal(theirs, weights) for theirs in everyone)


def fit(world, epochs):
    train = pw.Stage("train", world.device, precision="auto")
    test = pw.Stage("test", device="cpu")

    torch.manual_seed(world.rank)  # The ranks start apart, and DDP brings them together.
    training, held_out = digits()
    sampler = DistributedSampler(training)
    loader = DataLoader(training, 32, sampler=sampler)
    model = DistributedDataParallel(pw.to_device(network(), world.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with train.using(model, optimizer):
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            train_epoch(train, model, optimizer, loader)
            if world.is_main:
                with test.using(model.module):
                    score = accuracy(test, model.module, DataLoader(held_out, 128))
                print(f"epoch {epoch + 1}: accuracy {score:.1%}")
    return ranks_agree(model, world)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs
    with pw.init_distributed() as world:
        agree = fit(world, epochs)
    verdict = "equal" if agree else "DIFFERENT"
    sys.stdout.write(f"rank {world.rank} of {world.size} on {world.device}: weights {verdict}\n")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
