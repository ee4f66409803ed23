"""Collectives among streams and in graphs, and ranks that wait for each other."""

import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from checks import GPU, RANK, TIMEOUT, expect, on_gpu, run
from torch import nn
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel as DDP

from placewise._sim.core.machine import current

SLOW = 1.3  # seconds: long enough for a waiting rank to look twice


def check_a_result_is_used_before_its_wait():
    tensor = on_gpu([1])
    work = dist.all_reduce(tensor, async_op=True)
    with pytest.raises(RuntimeError, match=r"(?s)all_reduce .* NCCL's stream.*call its wait\(\)"):
        tensor + 1
    work.wait()
    expect(tensor + 1, [3])


def check_an_input_may_be_read_but_not_written_meanwhile():
    part, parts = on_gpu([RANK]), [on_gpu([0]), on_gpu([0])]
    work = dist.all_gather(parts, part, async_op=True)
    expect(part + 1, [RANK + 1])
    with pytest.raises(RuntimeError, match="may still be reading on NCCL's stream"):
        part.zero_()
    work.wait()


def check_a_wait_holds_back_only_the_current_stream():
    side, tensor = torch.cuda.Stream(), on_gpu([1])
    work = dist.all_reduce(tensor, async_op=True)
    with torch.cuda.stream(side):
        work.wait()
        expect_later = tensor * 2
    with pytest.raises(RuntimeError, match="NCCL's stream"):
        tensor + 1
    dist.barrier(device_ids=[RANK])
    torch.cuda.current_stream().wait_stream(side)
    expect(expect_later, [4])


def check_a_collective_reads_what_another_stream_is_writing():
    side, tensor = torch.cuda.Stream(), on_gpu([1])
    with torch.cuda.stream(side):
        tensor.add_(1)
    with pytest.raises(RuntimeError, match=r"^Race: all_reduce .* add_ at"):
        dist.all_reduce(tensor)
    torch.cuda.synchronize()


def check_a_future_and_a_functional_result_serve_any_stream():
    side, tensor = torch.cuda.Stream(), on_gpu([1])
    with torch.cuda.stream(side):
        future = dist.all_reduce(tensor, async_op=True).get_future()
        result = functional.all_reduce(on_gpu([2]), "sum", dist.group.WORLD)
    expect(future.wait()[0] + result.wait(), [6])


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def losses(model, accumulate=1):
    """Every rank has the same batches. They come by a stream, so all that torch does is watched."""
    side, optimizer, found = torch.cuda.Stream(), torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(3 * accumulate):
        batch = torch.randn(6, 5, generator=torch.Generator().manual_seed(step)).pin_memory()
        with torch.cuda.stream(side):
            batch = batch.to(GPU, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        loss = nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:])
        loss.backward()
        if (step + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        found.append(loss.detach())
    assert current().watchers
    return torch.stack(found)


def assert_trains(wrap):
    for accumulate in (1, 2):
        expected = losses(new_model().to(GPU), accumulate)
        torch.testing.assert_close(losses(wrap(new_model()), accumulate), expected)


def check_ddp_raises_no_alarm():
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        assert_trains(lambda model, options=options: DDP(model.to(GPU), [RANK], **options))


def check_fsdp1_raises_no_alarm():
    def wrapped(model, **options):
        policy = ModuleWrapPolicy([nn.Linear])
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=GPU, **options)

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        for options in [
            {},
            {"forward_prefetch": True, "use_orig_params": True, "limit_all_gathers": False},
            {"backward_prefetch": BackwardPrefetch.BACKWARD_POST},
        ]:
            assert_trains(lambda model, options=options: wrapped(model, **options))
        offloaded = wrapped(new_model(), cpu_offload=CPUOffload(offload_params=True))
        torch.testing.assert_close(losses(offloaded), losses(new_model().to(GPU)))


def check_fsdp2_raises_no_alarm():
    def sharded(model, **options):
        for module in (*model[::2], model):
            fully_shard(module, **options)
        model[0].set_modules_to_forward_prefetch([model[2], model[4]])
        model[4].set_modules_to_backward_prefetch([model[2], model[0]])
        return model

    for options in ({}, {"reshard_after_forward": False}, {"offload_policy": CPUOffloadPolicy()}):
        assert_trains(lambda model, options=options: sharded(model, **options))


def check_a_graph_replays_its_collectives():
    tensor, graph = on_gpu([0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = tensor * 2
        dist.all_reduce(total)
        most = functional.all_reduce(tensor, "max", dist.group.WORLD).wait()
    for step in range(2):
        tensor.fill_(RANK + step)
        graph.replay()
        expect(torch.cat([total, most]), [2 + 4 * step, 1 + step])


def check_a_graph_of_ddp_matches_eager_mode():
    def train(graphed):
        side, batch = torch.cuda.Stream(), torch.zeros(6, 5, device=GPU)
        side.wait_stream(torch.cuda.current_stream())

        def step():
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:]).backward()
            optimizer.step()

        with torch.cuda.stream(side):
            model = DDP(new_model().to(GPU))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(11):  # DDP times its first ten steps.
                step()
        torch.cuda.current_stream().wait_stream(side)
        if graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for seed in range(3):
            batch.normal_(generator=torch.Generator(GPU).manual_seed(2 * seed + RANK))
            graph.replay() if graphed else step()
        return model.state_dict()

    torch.testing.assert_close(train(graphed=True), train(graphed=False))


def check_a_slow_rank_is_no_error():
    tensor = on_gpu([1])
    time.sleep(SLOW * RANK)
    dist.all_reduce(tensor)
    expect(tensor, [2])


def check_a_rank_whose_other_thread_will_call_is_no_error():
    other, first, second = dist.new_group(timeout=TIMEOUT), on_gpu([1]), on_gpu([2])
    if RANK == 0:
        late = threading.Timer(SLOW, dist.all_reduce, [first], {"group": other})
        late.start()
        dist.all_reduce(second)
        late.join()
    else:
        dist.all_reduce(first, group=other)
        dist.all_reduce(second)
    expect(torch.cat([first, second]), [2, 4])


def check_ranks_that_wait_for_each_other_fail_with_a_table():
    first, second = dist.new_group(timeout=TIMEOUT), dist.new_group(timeout=TIMEOUT)
    with pytest.raises(dist.DistBackendError, match="The ranks wait for each other") as caught:
        if RANK == 0:
            dist.all_reduce(on_gpu([1]), group=first)
        else:
            dist.recv(on_gpu([1]), src=0, group=second)
    caught.match(r"rank 0  waits for rank 1 in all_reduce of 1 float32 at \S*asynchrony.py:\d+\n")
    caught.match(r"rank 1  waits for rank 0 in send and recv at \S*asynchrony.py:\d+")
    dist.barrier(device_ids=[RANK])


def check_a_rank_that_is_slow_to_recover_causes_no_second_deadlock():
    first, second = dist.new_group(timeout=TIMEOUT), dist.new_group(timeout=TIMEOUT)
    with pytest.raises(dist.DistBackendError, match="The ranks wait for each other"):
        dist.all_reduce(on_gpu([1]), group=(first, second)[RANK])
    time.sleep(SLOW * RANK)
    dist.all_reduce(summed := on_gpu([1]))
    expect(summed, [2])


torch.cuda.set_device(GPU)
dist.init_process_group("nccl", timeout=TIMEOUT)
run(globals())
dist.destroy_process_group()
