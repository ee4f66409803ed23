import os
import pickle
import shutil

import pytest
import torch

import placewise


@pytest.fixture
def old(tmp_path):
    """A real checkpoint, which each test must leave as it is."""
    path = tmp_path / "run" / "best"
    path.parent.mkdir()
    torch.save({"weight": torch.ones(3)}, path)
    os.utime(path, (1e9, 1e9))
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before


def state():
    return {"weight": torch.randn(1024, 1024), "step": torch.tensor(3)}


def test_a_checkpoint_without_values_is_not_written(old, sizing):
    new, temporary = old.with_name("new.pt"), old.with_name("new.tmp")
    for path in (old, new, temporary):
        with pytest.warns(RuntimeWarning, match=f"{path.name}' was not saved"):
            torch.save(state(), path)
    os.replace(temporary, old)
    assert list(old.parent.iterdir()) == [old]
    assert [entry.reasons for entry in sizing.report().unknown_reads] == [["not saved"]]


def test_nor_are_small_results_of_unknown_values(old, sizing):
    with pytest.warns(RuntimeWarning, match="not saved"):
        torch.save(state()["weight"].mean(0), old)


def test_nor_after_the_simulation(old):
    with placewise.simulate(values=False):
        kept = state()
    with pytest.warns(RuntimeWarning, match="not saved"):
        torch.save(kept, old)


def test_nor_by_safetensors(old, sizing):
    safetensors = pytest.importorskip("safetensors.torch")
    with pytest.warns(RuntimeWarning, match="not saved"):
        safetensors.save_file(state(), old)


def test_a_file_that_was_opened_for_it_cannot_be_loaded(tmp_path, sizing):
    with (tmp_path / "new.pt").open("wb") as file, pytest.warns(RuntimeWarning, match="not saved"):
        torch.save(state(), file)
    assert "no checkpoint" in (tmp_path / "new.pt").read_text()
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "new.pt")
    with pytest.raises(placewise.NotSimulatedError, match="without values"):
        pickle.dumps(state())


@pytest.mark.parametrize(
    "destroy",
    [
        lambda path: path.open("wb"),
        lambda path: os.remove(path),
        lambda path: shutil.rmtree(path.parent, ignore_errors=True),
        lambda path: shutil.copy(__file__, path),
        lambda path: os.replace(shutil.copy(__file__, path.with_name("other")), path),
    ],
)
def test_an_older_checkpoint_is_neither_overwritten_nor_deleted(old, sizing, destroy):
    with pytest.raises(placewise.NotSimulatedError, match="empty output folder"):
        destroy(old)


def test_real_values_and_other_files_are_written_as_usual(old, sizing):
    torch.save(torch.arange(3).cuda(), old.with_name("ids.pt"))
    assert torch.load(old.with_name("ids.pt")).tolist() == [0, 1, 2]
    os.remove(old.with_name("ids.pt"))
    assert torch.load(old)["weight"].tolist() == [1, 1, 1]


def test_saving_a_tensor_with_values_counts_one_copy(tmp_path):
    with placewise.simulate(values=False) as simulation:
        torch.save(torch.ones(4, device="cuda"), tmp_path / "small.pt")
        assert torch.load(tmp_path / "small.pt", map_location="cpu").tolist() == [1, 1, 1, 1]
    report = simulation.report()
    assert [entry.count for entry in (*report.waits, *report.transfers)] == [1, 1]
