"""A batch that is run in parts."""

import pytest
from support.stages import TWO_BY_TWO

import meshfold as mf

torch = pytest.importorskip("torch")

from support.across import Encoder, Residual  # noqa: E402

CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A few chained sums of up to some hundred f32 terms of size 1."""


pytestmark = pytest.mark.usefixtures("inference")


class Positions(torch.nn.Module):
    """Each sequence has a bias of its own, and all have the same positions."""

    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(50, 32), torch.nn.Embedding(10, 32)
        self.bias, self.head = torch.nn.Parameter(torch.randn(6, 1, 32)), torch.nn.Linear(32, 5)

    def forward(self, ids):
        hidden = (self.words(ids) + self.places(torch.arange(10)) + self.bias).softmax(-1)
        return self.head(hidden), hidden


@pytest.mark.slow
def test_parts_that_are_no_whole_tiles_keep_the_values_and_replay():
    model, ids = Positions(), torch.randint(50, (6, 10))
    compiled = mf.compile(model, ids, pin={"parts": 3}, **TWO_BY_TWO)
    assert len(compiled.plan) % 3 == 0 and "in 3 parts" in str(compiled)
    torch.testing.assert_close(compiled(ids), model(ids), **CLOSE)
    assert mf.compile(model, ids, plan=compiled.plan, **TWO_BY_TWO).timing == compiled.timing


@pytest.mark.slow
@pytest.mark.parametrize(("make", "shape"), [(Encoder, (4, 24, 64)), (Residual, (4, 3, 16, 64))])
def test_attention_and_windows_stay_within_their_parts(make, shape):
    model, x = make(), torch.randn(shape)
    torch.testing.assert_close(mf.compile(model, x, pin={"parts": 2, "merges": ""}, **TWO_BY_TWO)(x), model(x), **CLOSE)


@pytest.mark.parametrize(
    "mix",
    [lambda y: y - y.mean(0), lambda y: y.flip(0) @ y[:32].T, lambda y: y[1:] @ y.T, lambda y: y.cumsum(0)],
    ids=["mean", "flip", "shift", "running sum"],
)
def test_a_model_that_mixes_its_batch_is_refused(mix):
    class Mixing(torch.nn.Linear):
        def forward(self, x):
            return mix(super().forward(x))

    with pytest.raises(mf.Error, match=r"parts is 2, but \w+ (has no axis|passes a tensor)"):
        mf.compile(Mixing(32, 32), torch.zeros(64, 32), pin={"parts": 2}, **TWO_BY_TWO)


def test_parts_are_pinned_for_the_whole_model():
    with pytest.raises(mf.Error, match="parts is 1 for one launch and 2 for another"):
        pin = {"launches.0.parts": 1, "launches.1.parts": 2}
        mf.compile(torch.nn.Linear(32, 32), torch.zeros(64, 32), pin=pin, **TWO_BY_TWO)


@pytest.mark.slow
def test_the_search_takes_parts_to_stay_on_chip():
    model = torch.nn.Sequential(torch.nn.Conv2d(32, 64, 1), torch.nn.MaxPool2d(2), torch.nn.Conv2d(64, 32, 3, 2))
    x, slow_memory = mf.Tensor((16, 32, 64, 64), "f32"), {"chip.memory.bytes_per_cycle": 1}
    settings = TWO_BY_TWO | {"set": TWO_BY_TWO["set"] | slow_memory}
    whole, searched = (mf.compile(model, x, pin=pin, **settings) for pin in ({"parts": 1}, {}))
    assert searched.plan[0].parts > 1
    assert searched.timing.dram_bytes < whole.timing.dram_bytes / 2 and searched.timing.cycles < whole.timing.cycles
