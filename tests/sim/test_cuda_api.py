"""`torch.cuda` and `torch.accelerator`, name by name."""

import inspect
import warnings

import pytest
import torch
from torch.cuda import Event, device_count  # Names imported before any simulation.

import placewise

pytestmark = pytest.mark.usefixtures("simulation")

# What to call each public function with, by the name of its parameter.
ARGUMENTS = {
    "device": lambda: 0,
    "device_index": lambda: 0,
    "peer_device": lambda: 1,
    "seed": lambda: 1,
    "stream": lambda: torch.cuda.Stream(),
    "new_state": lambda: torch.cuda.get_rng_state(),
    "new_states": lambda: torch.cuda.get_rng_state_all(),
    "fraction": lambda: 0.5,
    "callables": lambda: torch.sin,
    "sample_args": lambda: (torch.ones(1, device="cuda"),),
    "obj": lambda: torch.ones(1).cuda(),
}

# Every other public name must work. Older releases lack some of these.
NOT_SIMULATED = """
    export_dot export_graph_data GreenContext current_blas_handle current_solver_handle
    CUDAPluggableAllocator caching_allocator_alloc caching_allocator_delete change_current_allocator
    MemPool use_mem_pool clock_rate device_memory_used list_gpu_processes memory_usage power_draw
    temperature utilization
""".split()


def public_callables():
    for module in (torch.cuda, torch.accelerator):
        for name in module.__all__:
            value = getattr(module, name)
            is_error = isinstance(value, type) and issubclass(value, Exception)
            if callable(value) and not is_error and name != "Tensor":
                yield pytest.param(module, name, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize(("module", "name"), list(public_callables()))
def test_each_public_name_works_unless_it_is_listed_as_not_simulated(module, name, simulation):
    function = getattr(module, name)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        parameters = []
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = [p.name for p in required] if name != "ExternalStream" else ["stream_ptr"]
    torch.cuda.init()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments = [ARGUMENTS.get(name, int)() for name in names]
        if name in NOT_SIMULATED or (module, name) == (torch.accelerator, "get_device_capability"):
            with pytest.raises(placewise.NotSimulatedError) as caught:
                function(*arguments)
            assert [str(error) for error in simulation.not_simulated] == [str(caught.value)]
            return
        result = function(*arguments)
    assert not simulation.not_simulated
    assert not name.endswith(("Tensor", "Storage")) or result.device.type == "cuda"


def test_the_machine():
    assert torch.cuda.is_available() and device_count() == torch.accelerator.device_count() == 2
    assert torch.accelerator.current_accelerator() == torch.device("cuda")
    assert torch.get_device_module() is torch.cuda
    assert torch.version.cuda and torch.backends.cuda.is_built()
    assert torch.backends.cudnn.is_available() and torch.backends.cudnn.version() > 90000
    properties = torch.cuda.get_device_properties(1)
    assert (properties.major, properties.total_memory) == (8, 40_536 << 20)
    with torch.accelerator.device_index(1):
        assert torch.cuda.current_device() == 1
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.cuda.get_device_properties(2)
    with pytest.raises(torch.AcceleratorError, match="invalid device ordinal"):
        torch.cuda.set_device(2)


@pytest.mark.parametrize(("model", "native"), [("T4", False), ("V100", False), ("H100", True)])
def test_bfloat16_is_native_from_ampere_on(model, native):
    with placewise.simulate(model=model):
        assert model in torch.cuda.get_device_name()
        assert torch.cuda.is_bf16_supported(including_emulation=False) == native


def test_streams():
    side = torch.cuda.Stream(1)
    assert isinstance(side, torch.cuda.Stream) and isinstance(side, torch.Stream)
    for context in (torch.cuda.stream(side), side):
        with context:
            assert torch.cuda.current_stream() == torch.accelerator.current_stream() == side
            torch.ones(1, device="cuda").record_stream(side)
        assert torch.cuda.current_device() == 0
        assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1) != side
    assert torch.Stream().device.type == "cuda" and torch.Stream("cpu").device.type == "cpu"


def test_events():
    start, end = Event(enable_timing=True), torch.Event(enable_timing=True)
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    start.record()
    torch.cuda.current_stream().record_event(end).synchronize()
    assert end.query() and start.elapsed_time(end) > 0


def test_a_call_that_escapes_the_mode_never_reaches_real_cuda():
    with torch._C.DisableTorchFunction(), pytest.raises(placewise.NotSimulatedError):
        torch.ones(1, device="cuda")


def test_tuning_knobs_read_back():
    cuda = torch.backends.cuda
    assert "Cusolver" in str(cuda.preferred_linalg_library("cusolver"))
    cuda.cufft_plan_cache.max_size = 8
    cuda.cufft_plan_cache.clear()
    assert (cuda.cufft_plan_cache.max_size, cuda.cufft_plan_cache.size) == (8, 0)
