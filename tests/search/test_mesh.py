"""Tensors that are placed by chip: the values of every kind of split, what the search finds, and its pins."""

import copy
import pickle
from collections import Counter

import numpy as np
import pytest

import meshfold as mf
from meshfold.search.mesh.choice import Chooser
from meshfold.search.mesh.elimination import Table, cheapest
from meshfold.search.mesh.routes import NEVER

torch = pytest.importorskip("torch")

from support.meshes import Block, Deep, Experts, Images, Remembering, on_chips, seeded  # noqa: E402

CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A few chained sums of up to some hundred f32 terms of size 1."""
A, B = (np.random.default_rng(0).standard_normal(shape, np.float32) / 4 for shape in ((64, 128), (128, 128)))
MODELS = {
    "sequences": (Block, lambda: [torch.randn(2, 32, 64)]),
    "ragged": (Block, lambda: [torch.randn(4, 10, 64)]),
    "experts": (Experts, lambda: [torch.randn(16, 32), torch.randint(4, (16,))]),
    "images": (Images, lambda: [torch.randn(4, 16, 6, 6)]),
    "state": (Remembering, lambda: [torch.randn(12, 64)]),
}


def kinds_in(compiled):
    return Counter(each.kind for each in compiled._planned.module.collectives)


def on_meta(make):
    with torch.device("meta"):
        return make().bfloat16().eval()


def layers(width, count):
    return lambda: torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(count)))


@pytest.mark.parametrize(
    ("split", "kinds"),
    [("m n", {}), ("n/2 k", {"all-gather": 1}), ("k>m k>n", {"reduce-scatter": 2})],
)
def test_a_product_split_as_pinned(split, kinds):
    compiled = mf.compile("matmul", A, B, pin={"mesh.splits.0": split}, **on_chips("2x2"))
    np.testing.assert_allclose(compiled(A, B), A @ B, **CLOSE)
    assert kinds_in(compiled) == kinds
    assert (compiled.timing.collective_cycles > 0) == bool(kinds)


def test_chips_that_do_not_divide_a_kernel_still_share_it():
    compiled = mf.compile("matmul", A, B, layout="free", **on_chips("3x1"))
    np.testing.assert_allclose(compiled(A, B), A @ B, **CLOSE)
    assert compiled._planned.module.tensors["c"].size < 0.4 * 64 * 128


def test_a_length_that_each_call_chooses():
    rows = mf.Tensor((mf.Dim("rows", 64), 128), "f32")
    compiled = mf.compile("matmul", rows, B, layout="free", **on_chips("2x1"))
    np.testing.assert_allclose(compiled(A[:37], B), A[:37] @ B, **CLOSE)
    assert compiled.plan[0].mesh.splits == {"0": "n"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh", "seed"),
    [
        ("sequences", "2x2", 10),
        ("ragged", "4x1", 1),
        ("experts", "2x2", 17),
        ("images", "2x1", 23),
        ("state", "2x2", 4),
    ],
)
def test_any_splits_have_pytorchs_values_in_any_order(name, mesh, seed, monkeypatch):
    random, times = np.random.default_rng(seed), Chooser._times

    def drawn_times(chooser, number):
        real = times(chooser, number)
        return np.where(real < NEVER, random.random(len(real)) * 1e7, real)

    monkeypatch.setattr(Chooser, "_times", drawn_times)
    make, inputs = MODELS[name]
    model, given = seeded(make), inputs()
    reference, own = copy.deepcopy((model, given))
    compiled = mf.compile(model, *given, **on_chips(mesh))
    assert len(kinds_in(compiled)) > 1
    for compiled._runner.seed in range(2):
        torch.testing.assert_close((compiled(*given), given), (reference(*own), own), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pin", "shard"),
    [
        ("sequences", {"mesh.tensors.x": "0"}, {"x": (1, 32, 64)}),
        ("sequences", {"mesh.tensors.x": "1", "mesh.splits.attention": "m"}, {"x": (2, 16, 64)}),
        ("experts", {"mesh.splits.matrices": "b0"}, {"matrices": (64, 32)}),
    ],
    ids=["data", "sequence", "expert"],
)
def test_each_kind_of_parallelism_can_be_pinned(name, pin, shard):
    make, inputs = MODELS[name]
    model, given = seeded(make), inputs()
    compiled = mf.compile(model, *given, pin=pin, **on_chips("2x1"))
    torch.testing.assert_close(compiled(*given), model(*given), **CLOSE)
    shapes = {x.source_name or key: x.tensor.shape for key, x in compiled._planned.module.variables.items()}
    assert shard.items() <= shapes.items()


@pytest.mark.slow
def test_a_pipeline_has_pytorchs_values_and_replays(tmp_path):
    model, x = seeded(Deep), torch.randn(3, 32, 32)
    compiled = mf.compile(model, x, pin={"mesh.stages": 2}, **on_chips("2x2"))
    torch.testing.assert_close(pickle.loads(pickle.dumps(compiled))(x), model(x), **CLOSE)
    assert "2 stages, through which the batch goes in 3 microbatches" in str(compiled)
    compiled.save_plan(tmp_path / "plan.json")
    assert mf.compile(model, x, plan=tmp_path / "plan.json", **on_chips("2x2")).timing == compiled.timing


def shared_out(make, shape, **changes):
    """Only the decisions between chips."""
    from meshfold.driver.compile import open_source
    from meshfold.driver.mesh import shared_out
    from meshfold.driver.planner import Planner
    from meshfold.driver.settings import Settings

    source, planner = open_source(on_meta(make)), Planner("wormhole-t3k", Settings(set=changes)).by_chip()
    module = source.to_module(source.bind((mf.Tensor(shape, "bf16"),), {}), planner)
    return shared_out(module, planner.mesh, planner)


def test_the_search_splits_the_batch_the_weights_or_the_depth():
    many_rows = shared_out(layers(1024, 2), (8192, 1024))
    assert set(many_rows.plan.splits.values()) == {"m"}
    assert not many_rows.module.collectives

    few_rows = shared_out(layers(8192, 2), (32, 8192))
    assert list(few_rows.plan.splits.values()) in (["n", "k>n"], ["n", "n"])
    assert len(few_rows.module.collectives) == 1

    too_deep = shared_out(layers(2048, 66), (4096, 2048), **{"system.chips.memory": "256 MiB"})
    assert too_deep.plan.stages == 8
    assert too_deep.nbytes <= 256 << 20


def test_a_model_that_is_too_large_is_refused_with_the_chips_that_would_hold_it():
    small = {"system.chips.memory": "20 MiB"}
    with pytest.raises(mf.Error, match=r"needs 2\d\d.* MiB of dram.* 16 chips would hold it .*shape=8x2"):
        shared_out(layers(8192, 2), (32, 8192), **small)
    assert shared_out(layers(8192, 2), (32, 8192), **small, **{"system.array.shape": "8x2"}).nbytes <= 20 << 20


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ({"mesh.splits.0": "q"}, "cannot be split so over 2 chips. Use '-', 'm', 'n'"),
        ({"mesh.tensors.z": "0"}, "mesh.tensors.z matches nothing"),
        ({"mesh.split": "m"}, "mesh.splits.LAUNCH"),
        ({"mesh.stages": 3}, "Use 2"),
        ({"mesh.stages": 2}, "there is no pipeline of 2 stages"),
    ],
)
def test_pins_that_cannot_be_met(pin, message):
    with pytest.raises(mf.Error, match=message):
        mf.compile("matmul", A, B, pin=pin, **on_chips("2x1"))


def test_a_back_end_without_collectives_gets_interleaved_tensors(tmp_path):
    compiled = mf.compile("matmul", A, B, pin={"mesh.splits.0": "k>n"}, **on_chips("2x1"))
    with pytest.warns(UserWarning, match="--to mlir has no collectives. Its files have another plan"):
        files = compiled.emit("mlir", tmp_path)
    assert "level=chip" in "".join(path.read_text() for path in files)
    compiled.report(tmp_path / "page.html")
    assert "<td>reduce-scatter</td>" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("seed", range(3))
def test_elimination_finds_what_trying_everything_does(seed):
    random, count = np.random.default_rng(seed), 7
    costs = [random.random(3) for _ in range(count)]
    links = [Table(tuple(sorted(random.choice(count, 2, False))), random.random((3, 3))) for _ in range(12)]

    def total(choice):
        own = sum(cost[each] for cost, each in zip(costs, choice, strict=True))
        return own + sum(link.costs[choice[link.nodes[0]], choice[link.nodes[1]]] for link in links)

    assert total(cheapest(costs, links)) == min(map(total, np.ndindex((3,) * count)))


def test_a_kernel_with_a_table_of_indices_has_a_free_layout():
    ids, table = np.arange(32, dtype=np.int32)[::-1].copy(), B[:64]
    compiled = mf.compile("embedding", ids, table, layout="free", **on_chips("2x1"))
    np.testing.assert_array_equal(compiled(ids, table), table[ids])


def test_only_an_axis_that_is_split_is_padded():
    a, b = mf.Tensor((256, 4096), "bf16"), mf.Tensor((4096, 256), "bf16")
    module = mf.compile("matmul", a, b, pin={"mesh.splits.0": "m"}, **on_chips("3x1"))._planned.module
    assert module.tensors["c"].shape == (86, 256)


def test_a_refusal_does_not_count_on_gathering_what_it_cuts():
    a, b = mf.Tensor((131072, 65536), "bf16"), mf.Tensor((65536, 65536), "bf16")
    with pytest.raises(mf.Error, match=r"which is 2[04](\.0)? GiB on each .* 8 chips would hold it"):
        mf.compile("matmul", a, b, target="wormhole-n300", layout="free", tune=False)
