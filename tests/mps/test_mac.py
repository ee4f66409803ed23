"""The machine looks like a Mac to torch and to the library."""

import copy
import io

import pytest
import torch
from torch import nn

import placewise as pw
from placewise._sim.backends.mps.backend import CASTS

MPS = torch.device("mps", 0)


def test_torch_finds_mps_and_no_cuda(mac):
    assert torch.backends.mps.is_available() and torch.backends.mps.is_built()
    assert (torch.mps.device_count(), torch.accelerator.device_count()) == (1, 1)
    assert torch.accelerator.current_accelerator() == torch.device("mps")
    assert torch.get_device_module() is torch.mps
    assert not (torch.cuda.is_available() or torch.backends.cuda.is_built() or torch.version.cuda)
    for call in (torch.ones(1).cuda, lambda: torch.ones(1, device="cuda"), torch.cuda.synchronize):
        with pytest.raises(AssertionError, match="Torch not compiled with CUDA enabled"):
            call()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: torch.cuda.set_device(0), AttributeError, "no attribute '_cuda_setDevice'"),
        (torch.cuda.Event, RuntimeError, "dummy base class Event"),
        (lambda: torch.set_default_tensor_type(torch.cuda.FloatTensor), TypeError, "not available"),
    ],
)
def test_every_build_of_torch_lacks_cuda_in_a_macs_words(mac, call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert "which has no CUDA" in caught.value.__notes__[0]
    assert not torch.distributed.is_nccl_available()


def test_it_leaves_no_mps_behind():
    before = torch.backends.mps.is_available(), torch.version.cuda
    with pw.simulate(device="mps"):
        assert torch.backends.mps.is_available()
        torch.manual_seed(0)
    assert (torch.backends.mps.is_available(), torch.version.cuda) == before


@pytest.mark.parametrize("device", ["mps", "mps:0", "mps:1", 0, MPS])
def test_every_name_means_the_one_gpu(mac, device):
    x = torch.ones(2).to(device) + torch.ones(2, device=device)
    assert (x.device, x.is_mps, x.is_cuda, x.is_cpu) == (MPS, True, False, False)
    assert repr(x) == "tensor([2., 2.], device='mps:0')"


def test_generators_and_seeds(mac):
    torch.manual_seed(3)
    state, host = torch.mps.get_rng_state(), torch.get_rng_state()
    first = torch.rand(3, device="mps")
    assert torch.equal(host, torch.get_rng_state())
    torch.mps.set_rng_state(state)
    assert torch.equal(first, torch.rand(3, device="mps"))
    assert torch.rand(1, device="mps", generator=torch.Generator("mps")).is_mps
    with pytest.raises(RuntimeError, match="Expected a 'mps' device type for generator"):
        torch.rand(1, device="mps", generator=torch.Generator())


def test_saving_loading_and_copying(mac):
    model, file = nn.Linear(2, 2).to("mps"), io.BytesIO()
    torch.save({"weight": model.weight, "wide": torch.ones(1).double()}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded["weight"].device, loaded["wide"].is_cpu) == (MPS, True)
    assert copy.deepcopy(model).weight.device == MPS
    with pytest.raises(TypeError, match="float64"):
        torch.load(io.BytesIO(file.getvalue()), map_location="mps")


def test_streams_and_events(mac):
    start, end = torch.mps.Event(enable_timing=True), torch.mps.Event(enable_timing=True)
    start.record()
    end.record()
    end.synchronize()
    assert end.query() and start.elapsed_time(end) >= 0
    with torch.Stream() as stream:
        assert stream == torch.accelerator.current_stream() and stream.device == MPS
        assert stream.record_event().query()


def test_an_event_that_outlives_its_simulation_frees_nothing_of_a_real_driver(monkeypatch):
    with pw.simulate(device="mps"):
        event = torch.mps.Event()
    released = []
    monkeypatch.setattr(torch._C, "_mps_releaseEvent", released.append, raising=False)
    del event
    assert released == []


def test_autocast_follows_the_lists_of_mps(mac):
    listed = {name for names in CASTS.values() for name in names}
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastMPS")
    assert {name[6:] for name in registered if "imname" not in name} <= listed
    x = torch.ones(2, 2, device="mps")
    with torch.autocast("mps"):
        half = x @ x
        assert (half.dtype, half.sum().dtype) == (torch.float16, torch.float32)
        assert nn.functional.batch_norm(half, None, None, training=True).dtype == torch.float32
        assert (x.cpu() @ x.cpu()).dtype == torch.float32


@pytest.mark.parametrize("precision", ["auto", "bf16", "fp32"])
def test_a_stage_trains_there(mac, precision):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    stage, before = pw.Stage("train", precision=precision), model[0].weight.clone()
    with stage.using(model, optimizer):
        for x, labels in stage.batches([(torch.randn(3, 4), torch.tensor([0, 1, 1]))] * 6):
            with stage.autocast():
                loss = nn.functional.cross_entropy(model(x), labels)
            stage.backward(loss)
            stage.step(optimizer, max_norm=1.0)
    assert pw.resolve("auto") == stage.device == loss.device == MPS
    assert not torch.equal(model[0].weight, before)


def test_recurrent_layers_and_attention_train(mac):
    x = torch.randn(3, 2, 4, device="mps", requires_grad=True)
    packed = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([3, 2]))
    assert packed.batch_sizes.is_cpu
    outputs = nn.LSTM(4, 4).to("mps")(packed)[0].data, nn.GRU(4, 4).to("mps")(x)[0]
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).to("mps")
    sum(output.sum() for output in (*outputs, layer(x))).backward()
    with torch.inference_mode():
        assert layer.eval()(x).device == x.grad.device == MPS


def test_memory_is_followed_and_runs_out():
    with pw.simulate(device="mps", memory="1MiB") as simulation:
        held = torch.ones(1 << 17, device="mps")
        assert torch.mps.current_allocated_memory() == held.nbytes
        assert pw.memory("mps").total == torch.mps.recommended_max_memory() == 1 << 20
        with pytest.raises(RuntimeError, match="MPS backend out of memory"):
            held.repeat(2)
    assert simulation.report().peak_memory == [held.nbytes]


def test_the_watermark_variable_lifts_the_limit_but_for_one_buffer(monkeypatch):
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "0.0")
    with pw.simulate(device="mps", memory="1MiB"):
        held = [torch.ones(1 << 17, device="mps") for _ in range(3)]
        with pytest.raises(RuntimeError, match="Invalid buffer size"):
            torch.cat(held)


@pytest.mark.parametrize("device", ["MPS", " mps:0", torch.device("mps")])
def test_spellings_of_the_device(device):
    with pw.simulate(device=device):
        assert pw.resolve("auto") == MPS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "mps", "gpus": 2}, "a Mac has one GPU"),
        ({"device": "mps", "model": "T4"}, "'T4' has no meaning on mps"),
        ({"device": "metal"}, "choose 'cuda' .* or 'mps'"),
    ],
)
def test_options_without_meaning(options, message):
    with pytest.raises(ValueError, match=message):
        pw.simulate(**options)


def test_one_back_end_at_a_time():
    with pw.simulate():
        old = torch.ones(1, device="cuda")
        with pytest.raises(RuntimeError, match="cannot simulate mps inside a simulation of cuda"):
            pw.simulate(device="mps").start()
        assert (old + 1).is_cuda
    with pw.simulate(device="mps"):
        new = torch.ones(1, device="mps")
        assert old.device == torch.device("cuda", 0)
        with pytest.raises(RuntimeError, match="on cuda:0 from another simulation"):
            new + old


def test_the_host_must_wait_for_a_download(mac):
    def download():
        return torch.ones(4, device="mps").to("cpu", non_blocking=True)

    for read in (torch.sum, torch.Tensor.tolist):
        with pytest.raises(RuntimeError, match=r"Race: .* may still be writing"):
            read(download())
    for wait in (torch.mps.synchronize, lambda: torch.ones(1, device="mps").item()):
        pending = download().view(2, 2)
        wait()
        assert pending.sum() == 4


def test_an_upload_does_not_keep_its_source_alive(mac):
    source = torch.ones(4)
    assert source.to("mps", non_blocking=True).sum().item() == 4
    source = source.to("mps", non_blocking=True)
    with pytest.raises(RuntimeError, match=r"Race: the copy at .* after that was freed"):
        source.cpu()
    with pw.simulate(device="mps", races=False):
        assert torch.ones(4).to("mps", non_blocking=True).sum().item() == 4
