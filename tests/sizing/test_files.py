"""A run without values leaves the disk as it found it, by the kernel's overlay or by the guard."""

import builtins
import importlib
import io
import os
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch
from sizing import writers
from sizing.writers import OLD, WRITERS, contents, prepare

import placewise
from placewise._children.environment import python_path
from placewise._dry_run import DryRun


@pytest.fixture
def folder(tmp_path, monkeypatch):
    prepare(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def unchanged(folder):
    before = contents(folder)
    yield
    assert before.items() <= contents(folder).items()


@pytest.fixture(params=["overlay", "guard"])
def dry_run(request, folder, monkeypatch):
    monkeypatch.setenv("PLACEWISE_OVERLAY", str(int(request.param == "overlay")))
    monkeypatch.setenv("PYTHONPATH", python_path(os.environ))
    (folder / "kept").mkdir()
    run = DryRun([str(folder / "kept")])
    if request.param == "overlay" and not run.by_kernel:
        with run:
            pytest.skip("this kernel allows no overlay")
    yield run
    shutil.rmtree(run.scratch, ignore_errors=True)


def test_a_command_sees_its_writes_and_changes_nothing(folder, dry_run):
    for name in WRITERS:
        prepare(folder / name)
    before = contents(folder)
    with dry_run:
        assert dry_run.start([sys.executable, writers.__file__]).wait() == 0
    assert contents(folder) == before
    written = Path(f"{dry_run.scratch}{folder}")
    assert (written / "overwrite/model").read_text() == writers.NEW
    assert (written / "empty_a_folder/run/c").read_text() == writers.NEW
    assert all(it.is_file() or it.is_dir() or it.is_symlink() for it in written.rglob("*"))


def test_what_is_let_through_is_written_in_place_and_leaves_no_scratch_folder(folder, dry_run):
    scratch = dry_run.scratch
    with dry_run:
        assert (
            dry_run.start([sys.executable, "-c", "open('kept/x', 'w').close(); exit(3)"]).wait()
            == 3
        )
    assert (folder / "kept/x").exists()
    assert (dry_run.scratch, os.path.exists(scratch)) == ("", False)


def test_a_cache_that_holds_the_working_folder_is_not_let_through(unchanged, folder, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder.parent))
    with placewise.simulate(values=False):
        os.remove("model")


@pytest.mark.parametrize("dry_run", ["overlay"], indirect=True)
def test_the_overlay_covers_native_programs(unchanged, dry_run):
    with dry_run:
        assert (
            dry_run.start(["sh", "-c", "rm -rf run && echo x > model && test ! -e run"]).wait() == 0
        )


@pytest.mark.parametrize("name", WRITERS)
def test_a_simulation_sees_its_writes_and_changes_no_older_file(unchanged, sizing, name):
    WRITERS[name]()


def with_torchscript(layer):
    torch.jit.trace(layer, torch.ones(1, 4)).save("model")
    return torch.jit.load("model").weight


def with_export(layer):
    os.symlink("model", "model.pt2")
    torch.export.save(torch.export.export(layer, (torch.ones(1, 4),)), "model.pt2")
    return torch.export.load("model.pt2").state_dict["weight"]


def with_a_shared_mapping(layer):
    torch.from_file("model", shared=True, size=16).copy_(layer.weight.detach().flatten())
    return torch.from_file("model", size=16).view(4, 4)


def with_numpy(layer):
    numpy = pytest.importorskip("numpy")
    layer.weight.detach().numpy().tofile("model")
    return torch.from_numpy(numpy.fromfile("model", "f4")).view(4, 4)


def with_safetensors(layer):
    safetensors = pytest.importorskip("safetensors.numpy")
    safetensors.save_file({"weight": layer.weight.detach().numpy()}, "model")
    return torch.from_numpy(safetensors.load_file("model")["weight"])


def with_h5py(layer):
    h5py = pytest.importorskip("h5py")
    with h5py.File("model", "w") as file:
        file["weight"] = layer.weight.detach().numpy()
    with h5py.File("model") as file:
        return torch.from_numpy(file["weight"][:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize(
    "save_and_load",
    [
        *(with_torchscript, with_a_shared_mapping, with_numpy, with_safetensors, with_h5py),
        pytest.param(with_export, marks=pytest.mark.slow),
    ],
)
def test_native_writers_change_no_older_file(unchanged, sizing, save_and_load):
    layer = torch.nn.Linear(4, 4)
    assert torch.equal(save_and_load(layer), layer.weight)


def test_nor_does_the_profiler(unchanged, sizing):
    with warnings.catch_warnings(action="ignore"):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.ones(1)
        profile.export_chrome_trace("model")
    assert "traceEvents" in Path("model").read_text()


def test_a_write_that_cannot_be_sent_elsewhere_is_refused(unchanged, sizing):
    with pytest.raises(PermissionError, match="older file"):
        io.FileIO("model", "w")
    os.remove("model")
    with pytest.raises(placewise.NotSimulatedError, match="from a file into a folder"):
        os.mkdir("model")


def test_python_is_as_it_was_afterwards(folder):
    modules = builtins, io, os, writers, torch, torch.serialization
    with placewise.simulate(values=False):
        pass  # It imports parts of torch.
    before = [{name: id(it) for name, it in vars(module).items()} for module in modules]
    with placewise.simulate(values=False):
        kept_open = open
    assert [{name: id(it) for name, it in vars(module).items()} for module in modules] == before
    with kept_open("model", "a") as file, io.FileIO("run/a", "w"):
        file.write("!")
    assert (folder / "model").read_text() == f"{OLD}!"


def test_trackers_are_off(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://tracker.invalid")
    with placewise.simulate(values=False):
        assert os.environ["WANDB_MODE"] == "disabled"
        assert os.environ["MLFLOW_TRACKING_URI"].startswith("file:")
    assert os.environ["WANDB_MODE"] == "online"


def test_nothing_is_uploaded(folder, monkeypatch, capsys):
    hub = pytest.importorskip("huggingface_hub")
    # Whatever reaches for the network fails.
    monkeypatch.setattr(importlib.import_module("huggingface_hub.hf_api"), "get_session", None)
    with placewise.simulate(values=False):
        assert hub.create_repo("me/model", exist_ok=True).repo_id == "me/model"
        hub.upload_file(path_or_fileobj="model", path_in_repo="model", repo_id="me/model")
        job = hub.HfApi().upload_folder(repo_id="me/model", folder_path="run", run_as_future=True)
    assert job.result().commit_url.endswith("0" * 40)
    assert "nothing is uploaded to 'me/model'" in capsys.readouterr().err
