"""`to_device` on the containers of other libraries."""

import pytest
import torch

import placewise as pw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.mark.parametrize("slots", [False, True])
def test_attrs(slots, elsewhere):
    attrs = pytest.importorskip("attrs")
    Batch = attrs.make_class(
        "Batch", {"x": attrs.field(converter=torch.neg)}, slots=slots, frozen=True
    )
    assert pw.to_device(Batch(torch.ones(1)), None, "half").x.item() == -1
    assert pw.to_device(Batch(torch.ones(1)), elsewhere).x.device == elsewhere


def test_pydantic(elsewhere):
    pydantic = pytest.importorskip("pydantic")

    class Batch(pydantic.BaseModel, arbitrary_types_allowed=True, frozen=True, extra="allow"):
        x: torch.Tensor
        count: int = 0

    batch = Batch(x=torch.ones(1), y=torch.ones(1))
    moved = pw.to_device(batch, elsewhere)
    assert moved.x.device == moved.y.device == elsewhere
    assert moved.model_fields_set == {"x", "y"}
    assert batch.y.is_cpu


@pytest.mark.parametrize("locked", [False, True])
def test_tensordict(locked, elsewhere):
    TensorDict = pytest.importorskip("tensordict").TensorDict
    contents = {"x": torch.ones(2), "next": {"ids": torch.ones(2, dtype=torch.long)}}
    batch = TensorDict(contents, [2], device="cpu", names=["row"], lock=locked)
    moved = pw.to_device(batch, elsewhere, torch.float16)
    assert moved.device == moved["next"].device == moved["next", "ids"].device == elsewhere
    assert (moved["x"].dtype, moved["next", "ids"].dtype) == (torch.float16, torch.long)
    assert moved.names == ["row"]
    assert batch.device == batch["x"].device == torch.device("cpu")


def test_transformers(elsewhere):
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_outputs import BaseModelOutput

    encoding = transformers.BatchEncoding({"ids": torch.ones(1).long(), "crops": [torch.ones(1)]})
    output = BaseModelOutput(last_hidden_state=torch.ones(1))
    moved_encoding, moved_output = pw.to_device([encoding, output], elsewhere, torch.float16)
    assert moved_encoding["ids"].dtype == torch.long
    assert moved_encoding["crops"][0].device == moved_output[0].device == elsewhere
    assert moved_output.last_hidden_state is moved_output["last_hidden_state"]
    with pytest.raises(pw.DeviceMismatchError, match=r"batch\['ids'\] is on cpu"):
        pw.check_same_device(output=moved_output, batch=encoding)


def test_lightning_modules_and_metrics_learn_of_their_device(elsewhere):
    lightning = pytest.importorskip("lightning")
    model = lightning.LightningModule()
    model.layer = torch.nn.Linear(1, 1)
    model.mean = pytest.importorskip("torchmetrics").MeanMetric()
    with pw.Stage("test", elsewhere).using(model):
        assert model.mean.mean_value.device == model.device == elsewhere
    assert model.mean.mean_value.device == model.device == torch.device("cpu")
    pw.to_device(model, elsewhere)
    assert model.device == model.mean.mean_value.device == elsewhere


def test_an_array_of_tensors_is_not_passed_over_in_silence():
    numpy = pytest.importorskip("numpy")

    class Array(numpy.ndarray):
        pass

    array = Array(1, dtype=object)
    array[0] = torch.ones(2)
    with pytest.warns(UserWarning, match="Array"):
        pw.to_device(array, "meta")
