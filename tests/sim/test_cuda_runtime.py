"""Details of `torch.cuda` that torch's own tests expect of a GPU.

The facts are from test/test_cuda.py, test_cuda_multigpu.py and test_transformers.py.
"""

import pytest
import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.cuda import comm
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import placewise


def test_an_error_of_the_runtime_has_its_code(simulation):
    with pytest.raises(torch.AcceleratorError) as bad_index:
        torch.arange(3, device="cuda")[torch.tensor([7])]
    with pytest.raises(torch.AcceleratorError) as bad_gpu:
        torch.ones(1, device="cuda:5")
    assert (bad_index.value.error_code, bad_gpu.value.error_code) == (710, 101)
    with pytest.raises(torch.cuda.CudaError, match="out of memory"):
        torch.cuda.check_error(2)


@pytest.mark.parametrize(("asked", "given"), [(-1, -1), (0, 0), (5, 0), (-100, -3)])
def test_a_stream_keeps_its_priority_within_the_range(simulation, asked, given):
    with torch.cuda.Stream(priority=asked) as stream:
        assert stream.priority == torch.cuda.current_stream().priority == given
    assert torch.cuda.current_stream().priority == 0


def test_a_stream_gives_its_handle_to_other_libraries(simulation):
    stream = torch.cuda.Stream()
    assert stream.__cuda_stream__() == (0, stream.cuda_stream)


def test_methods_can_be_called_through_their_classes(simulation):
    stream, graph, x = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.ones(1, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.Stream.wait_stream(stream, torch.cuda.current_stream())
    with torch.cuda.graph(graph, stream=stream):
        x += 1
    torch.cuda.Event.record(start)
    torch.cuda.CUDAGraph.replay(graph)
    torch.cuda.Event.record(end)
    torch.cuda.Event.synchronize(end)
    assert torch.cuda.Event.elapsed_time(start, end) > 0 and x.item() == 2


def test_events_on_two_gpus_have_no_time_between_them(simulation):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(torch.cuda.current_stream(0))
    end.record(torch.cuda.current_stream(1))
    with pytest.raises(torch.AcceleratorError, match="invalid resource handle") as raised:
        start.elapsed_time(end)
    assert "cuda:0 and cuda:1" in raised.value.__notes__[0]


def test_a_uuid_has_sixteen_bytes(simulation):
    uuid = torch.cuda.get_device_properties(1).uuid
    assert bytes(uuid.bytes).hex() == str(uuid).replace("-", "")
    assert len(uuid.bytes) == 16


def test_registered_memory_is_pinned_until_it_is_unregistered(simulation):
    buffer, other = torch.ones(8), torch.ones(8)
    runtime = torch.cuda.cudart()
    assert runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0) == 0
    assert (buffer.is_pinned(), buffer[2:].is_pinned(), other.is_pinned()) == (True, True, False)
    assert runtime.cudaHostUnregister(buffer.data_ptr()) == 0
    assert not buffer.is_pinned()


@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize(
    ("size", "text"), [(2**58, "268435456.00 GiB. GPU 1 has a total"), (2**61, "more than 1EB")]
)
def test_a_tensor_that_no_machine_could_hold_is_out_of_memory(record, size, text):
    with placewise.simulate(gpus=2, record=record):
        with pytest.raises(torch.OutOfMemoryError, match=f"Tried to allocate {text}"):
            torch.empty(size, dtype=torch.int8, device="cuda:1")
        with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
            torch.empty(size, dtype=torch.int8)


def test_emptying_the_cache_counts_as_a_sync_of_all_streams():
    with placewise.simulate(record=True):
        torch.ones(1, device="cuda")
        torch.cuda.empty_cache()
        assert torch.cuda.memory_stats()["num_sync_all_streams"] == 1


@pytest.mark.parametrize(
    ("shape", "text"), [((1, 2, 3), "index 0 has incorrect shape"), ((1, 3), "got total size 3")]
)
def test_scatter_checks_the_tensors_that_it_fills(simulation, shape, text):
    out = [torch.empty(shape, device="cuda:0"), torch.empty(2, 3, device="cuda:1")]
    with pytest.raises(RuntimeError, match=text):
        comm.scatter(torch.ones(4, 3), out=out)


def test_attention_warns_why_no_kernel_fits(simulation):
    inputs = [torch.ones(1, 2, 4, 8, device="cuda")] * 3
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        with pytest.warns(UserWarning) as caught, pytest.raises(RuntimeError, match="No available"):
            scaled_dot_product_attention(*inputs)
        with pytest.raises(RuntimeError, match="No available"):  # Warnings are errors here.
            scaled_dot_product_attention(*inputs)
    texts = [str(warning.message) for warning in caught]
    assert "{Half, BFloat16}" in texts[texts.index("Flash attention kernel not used because:") + 1]
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="Half, BFloat16"):
        assert not can_use_flash_attention(SDPAParams(*inputs, None, 0.0, False, False), debug=True)


def test_attention_with_every_kernel_off_says_so(simulation):
    with sdpa_kernel([]), pytest.raises(RuntimeError, match="No viable backend"):
        scaled_dot_product_attention(*[torch.ones(1, 2, 4, 8, device="cuda")] * 3)
