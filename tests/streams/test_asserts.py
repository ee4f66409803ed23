"""Values that a CUDA kernel asserts on."""

import pytest
import torch
from torch.nn import functional as F

import placewise

pytestmark = pytest.mark.usefixtures("simulation")


def names(device):
    x, i = torch.rand(2, 3, device=device), torch.tensor([1, 5], device=device)
    return {"torch": torch, "F": F, "x": x, "i": i}


ASSERTING = [
    ("x[i]", r"index\[1\] is 5, and must be from -2 to 1, since dimension 0 has size 2"),
    ("x[:, i]", "dimension 1 has size 3"),
    ("x[[0, 2]]", "is 2"),
    ("x[i] = 0", "is 5"),
    ("x.index_select(1, i)", "from 0 to 2"),
    ("x.index_select(1, -i[:1])", "is -1"),
    ("x.index_add_(0, i, x.clone())", "is 5"),
    ("x.index_fill(1, i, 0)", "from -3 to 2"),
    ("x.gather(1, i[None])", r"index\[0, 1\] is 5"),
    ("x.scatter(1, i[None], 1.0)", "is 5"),
    ("x.take(i + 1)", "the tensor has 6 elements"),
    ("F.embedding(i, x)", "the embedding has 2 rows"),
    ("torch.nn.Embedding(4, 2).to(i.device)(i)", "the embedding has 4 rows"),
    ("F.embedding_bag(i[None], x)", "the embedding has 2 rows"),
    ("F.cross_entropy(x, i)", r"target\[1\] is 5, and must be from 0 to 2, since there are 3"),
    ("F.cross_entropy(x, i, label_smoothing=0.1)", "there are 3 classes"),
    ("F.nll_loss(x[..., None], i[:, None])", "there are 3 classes"),
    ("F.one_hot(i, 3)", "there are 3 classes"),
    ("F.binary_cross_entropy(x + 1, x)", "from 0 to 1"),
    ("torch.bernoulli(x + 1)", "from 0 to 1"),
    ("torch.multinomial(x * torch.nan, 1)", "is nan"),
    ("torch._assert_async(i[0] > 1, 'too small')", "too small"),
]


@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize(("statement", "note"), ASSERTING)
def test_a_bad_value_raises_cudas_error_with_the_value_and_the_bound(statement, note, record):
    with placewise.simulate(record=record):
        with pytest.raises(
            torch.AcceleratorError, match=r"^CUDA error: device-side assert"
        ) as caught:
            exec(statement, names("cuda"))
        caught.match(note)
        assert torch.ones(2, device="cuda").sum() == 2
        with pytest.raises((IndexError, RuntimeError)) as caught:
            exec(statement, names("cpu"))
        assert "device-side" not in str(caught.value)


@pytest.mark.parametrize(
    "statement", ["x[5]", "x[:, 3] = 0", "x.select(0, 2)", "x.index_select(2, i)", "x[i.float()]"]
)
def test_what_the_host_checks_stays_an_index_error(statement):
    with pytest.raises(IndexError):
        exec(statement, names("cuda"))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x.gather(1, i.expand(3, 2))", "Size does not match at dimension 0"),
        ("x.scatter(1, i[None], x[None])", "same number of dimensions as src"),
    ],
)
def test_the_hosts_checks_come_before_an_assert(statement, message):
    with pytest.raises(RuntimeError, match=message):
        exec(statement, names("cuda"))


def test_the_note_names_the_line(line):
    with pytest.raises(torch.AcceleratorError) as caught:
        torch.ones(2, device="cuda")[torch.tensor([2], device="cuda")]  # lookup
    caught.match(f"at .*{line('lookup')}: torch.ones")
