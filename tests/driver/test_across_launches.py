"""Merges, shards and weights' layouts: their values against PyTorch, their pins, and their replay."""

import numpy as np
import pytest
from support.stages import TWO_BY_TWO

import meshfold as mf

torch = pytest.importorskip("torch")

from support.across import EXAMPLES, Encoder, Gated  # noqa: E402

CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A few chained sums of up to a hundred f32 terms of size 1."""

SHARED_SRAM = """
clock_ghz = 1.0
levels = ["card", "chip", "core"]
card.memory = { name = "dram", size = "1 GiB", bytes_per_cycle = 16, latency_cycles = 200 }
card.array.shape = [1, 1]
card.networks.bus.bytes_per_cycle = 256
chip.memory = { name = "sram", size = "16 MiB", bytes_per_cycle = 32, banks = "west east" }
chip.movers = { fill = {}, spill = {} }
chip.array.shape = [2, 2]
chip.networks.noc = { bytes_per_cycle = 64, multicast = "rectangle" }
core.memory = { name = "l1", size = "32 KiB", bytes_per_cycle = 64 }
core.movers = { reader = {}, writer = {} }
core.matrix = { shape = [16, 16, 16], cycles = { default = 4 } }
core.vector.lanes = 32
"""


pytestmark = pytest.mark.usefixtures("inference")


def kernels(compiled):
    return [launch.plan.kernel for launch in compiled._launches]


@pytest.mark.parametrize(
    ("merges", "expected"),
    [("", ["matmul"] * 3), ("1", ["matmul+matmul", "matmul"]), ("1 2", ["matmul+matmul+matmul"])],
)
def test_pinned_merges_keep_the_values(merges, expected):
    model, x = Gated(40, 72), torch.randn(70, 40)
    compiled = mf.compile(model, x, pin={"launches.0.merges": merges}, **TWO_BY_TWO)
    assert kernels(compiled) == expected
    torch.testing.assert_close(compiled(x), model(x), **CLOSE)


def test_a_merge_that_cannot_be_made_names_those_that_can():
    with pytest.raises(mf.Error, match=r"launches\.0\.merges has 2, which it cannot merge\. Next it could merge 1\."):
        mf.compile(Gated(), torch.zeros(64, 64), pin={"launches.0.merges": "2"}, **TWO_BY_TWO)


def test_a_result_that_is_also_returned_is_still_written():
    class Both(Gated):
        def forward(self, x):
            return self.down(inner := self.up(x)), inner

    model, x = Both(), torch.randn(128, 64)
    torch.testing.assert_close(mf.compile(model, x, **TWO_BY_TWO)(x), model(x), **CLOSE)


@pytest.mark.slow
def test_the_decisions_replay_from_a_file(tmp_path):
    model, x = Encoder(), torch.randn(2, 64, 64)
    searched = mf.compile(model, x, **TWO_BY_TWO)
    placements = [at for launch in searched._launches for at in launch.plan.tensors.values()]
    assert any(launch.plan.merges for launch in searched._launches)
    assert any(at.memory == "l1" and at.page != (32, 32) for at in placements)
    searched.save_plan(tmp_path / "plan.json")
    replayed = mf.compile(model, x, plan=tmp_path / "plan.json", **TWO_BY_TWO)
    assert (replayed.timing.plan, replayed.timing.cycles) == (searched.timing.plan, searched.timing.cycles)
    torch.testing.assert_close(replayed(x), model(x), **CLOSE)


def test_a_temporary_that_is_pinned_in_one_launch_lies_there_for_its_reader():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 64)), torch.randn(128, 64)
    pin = {"launches.0.tensors.y.memory": "l1", "launches.0.tensors.y.page": "32x96", "launches.0.tensors.y.pitch": 1}
    compiled = mf.compile(model, x, pin=pin, **TWO_BY_TWO)
    assert [at.page for at in compiled._launches[1].plan.tensors.values() if at.memory == "l1"] == [(32, 96)]
    torch.testing.assert_close(compiled(x), model(x), **CLOSE)


@pytest.mark.slow
def test_a_block_of_several_matrices_does_not_lie_in_one_matrixs_shard():
    class Scores(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze(-1).softmax(-1)

    model, x = Scores(64, 1), torch.randn(4, 50, 64)
    torch.testing.assert_close(mf.compile(model, x, **TWO_BY_TWO | {"tune": True})(x), model(x), **CLOSE)


@pytest.mark.slow
def test_a_shared_memory_holds_what_the_scratchpads_cannot(tmp_path):
    (target := tmp_path / "shared.toml").write_text(SHARED_SRAM)
    layers = torch.nn.Linear(32, 256, bias=False), torch.nn.ReLU(), torch.nn.Linear(256, 32, bias=False)
    model, x = torch.nn.Sequential(*layers), torch.randn(256, 32)
    compiled = mf.compile(model, x, target=target, pin={"launches.0.tensors.y.memory": "sram"}, tune=False)
    searched = mf.compile(model, x, target=target, tune=False)
    for each in (compiled, searched):
        assert each.timing.dram_bytes == 4 * x.numel() * 4  # The input, two weights and the result are of one size.
        torch.testing.assert_close(each(x), model(x), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ragged-sequences-in-shards", "gated-chain", "images-in-sets", "weights-laid-out"])
@pytest.mark.thorough
def test_each_kind_of_winner_has_pytorchs_values(name):
    """Each of up to ten roundings in a row is off by 2**-9 of a bf16, or 2**-7 of a block float's largest."""
    example = EXAMPLES[name]
    x = torch.randn(example.shape).to(torch.bfloat16)
    result, expected = example.compile()(x).double().numpy(), example.exact(x)
    rounding = 2**-7 if "storage" in example.options else 2**-8
    assert np.linalg.norm(result - expected) < np.sqrt(10) * rounding * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "batch"), [(0, 1), (1, 3), (2, 16), (3, 3), (4, 32)])
def test_any_pair_of_convolutions(seed, batch):
    """Windows are read in bands, from tensors in rows and in shards, and in strips if the batch is of sixteens."""
    draw = np.random.default_rng(seed).choice
    channels = [int(draw([1, 3, 4, 16])), int(draw([8, 32, 40])), int(draw([5, 32]))]
    sizes = [(int(draw([1, 2, 3, 5])), int(draw([1, 2])), int(draw([0, 1]))) for _ in range(2)]
    layers = [torch.nn.Conv2d(*channels[n : n + 2], *sizes[n]) for n in range(2)]
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
    sides = (int(draw([13, 16])), int(draw([13, 32, 35]))) if batch < 16 else (11, 12)
    x = torch.randn(batch, channels[0], *sides)
    torch.testing.assert_close(mf.compile(model, x, **TWO_BY_TWO)(x), model(x), **CLOSE)


@pytest.mark.slow
def test_images_enter_and_leave_their_sets_by_whole_tiles():
    layer, x = torch.nn.Conv2d(32, 32, 3, 1, 1).bfloat16(), mf.Tensor((16, 32, 6, 6), "bf16")
    compiled = mf.compile(layer, x, storage="bfp8", **TWO_BY_TWO)
    assert "lane by lane" not in str(compiled)
    assert compiled._planned.module.variables["layer0"].tensor.shape == (16 * 6 * 6, 32)
    assert mf.compile(layer, x, pin={"parts": 2}, **TWO_BY_TWO).plan[0].parts == 2
