"""Tenstorrent's programs: TTNN's default, and those of its experts."""

import numpy as np
import pytest
from support.cases import case, verdict
from support.machines import machine

import meshfold as mf
from meshfold.ir.flow import Options
from meshfold.library import matmul
from meshfold.lowering.pipeline import lower
from meshfold.machine.load import load_machine
from meshfold.plan.problem import Problem
from meshfold.search.baselines import expert_matmul, ttnn
from meshfold.search.baselines.ttnn_matmul import Config, default_config, matmul_plan
from meshfold.search.placements import Boundary


def product(m, k, n):
    kernel = matmul.trace({"a": mf.Tensor((m, k), "bf16"), "b": mf.Tensor((k, n), "bf16")}).kernel
    return Problem.of(kernel, load_machine("wormhole"), Options(accumulate="bf16"))


@pytest.mark.parametrize(
    ("sides", "block", "depth"),
    [((4096, 4096, 4096), (16, 16), 2), ((512, 1024, 1024), (2, 4), 4), ((6144, 6144, 6144), (12, 24), 1)],
)
def test_the_default_has_the_blocks_of_ttnn(sides, block, depth):
    """As the sizes of ttnn 0.81's circular buffers show them."""
    config = default_config(product(*sides))
    assert (config.program, config.block, config.depth) == ("mcast_2d", block, depth)


@pytest.mark.parametrize(("block", "subblock"), [((8, 8), (4, 2)), ((13, 10), (1, 5)), ((7, 11), (7, 1))])
def test_a_subblock_divides_its_block(block, subblock):
    plan = matmul_plan(product(256 * block[0], 256, 256 * block[1]), Config("mcast_2d", block, block, 1))
    assert plan.levels["core"].registers == subblock


EXPERTS = {
    "minimal": lambda problem: expert_matmul.minimal_plan(problem, 1, 2, 1),
    "dram-sharded": lambda problem: expert_matmul.dram_sharded_plan(problem, 2),
    "automatic": lambda problem: matmul_plan(problem, expert_matmul.automatic_config(problem)),
}


@pytest.mark.parametrize("name", EXPERTS)
def test_the_experts_programs_give_the_right_values(name):
    example = case("matmul", a=(20 if name == "dram-sharded" else 300, 170), b=(170, 500))
    problem = Problem.of(example.kernel, machine("small-wormhole"))
    assert verdict(example, lower(problem, EXPERTS[name](problem)), problem.machine).ok


def test_the_expert_beats_the_default_and_the_search_holds_its_slabs():
    tensors = mf.Tensor((32, 2048), "bf16"), mf.Tensor((2048, 6144), "bfp8")
    default = mf.compile("matmul", *tensors, target="wormhole", baseline="ttnn")
    expert = mf.compile("matmul", *tensors, target="wormhole", baseline="expert", layout={"b": "free"})
    ours = mf.compile("matmul", *tensors, target="wormhole", layout={"b": "free"}, tune=False)
    assert expert.timing.cycles < default.timing.cycles
    for each in (expert, ours):
        assert each._launches[0].plan.tensors["b"].page[0] == 2048 and not each._obstacles


@pytest.mark.parametrize(
    "example",
    [
        case("matmul", a=(200, 128), b=(128, 300), bias=(300,)),
        case("matmul", a=(20, 128), b=(128, 400)),
        case("matmul", a=(2, 900, 70), b=(70, 64)),
        case("attention", q=(1, 2, 256, 32), k=(1, 2, 256, 32), v=(1, 2, 256, 32)),
        case("attention", q=(1, 4, 200, 32), k=(1, 2, 200, 32), v=(1, 2, 200, 32), causal=True),
        case("decode", q=(1, 8, 1, 32), k=(1, 2, 500, 32), v=(1, 2, 500, 32)),
    ],
    ids=["2d", "1d-in0", "1d-in1", "attention", "causal", "decode"],
)
def test_its_programs_give_the_right_values(example):
    problem = Problem.of(example.kernel, machine("small-wormhole"))
    assert verdict(example, lower(problem, ttnn(problem, Boundary())), problem.machine).ok


def test_scattered_cores_share_without_multicast():
    pin = {"fold": "m:2 n:2", "at": "0x0 2x2 1x0 0x2"}
    tensors = mf.Tensor((128, 64), "bf16"), mf.Tensor((64, 128), "bf16")
    (launch,) = mf.compile("matmul", *tensors, target="wormhole", pin=pin, tune=False)._launches
    assert launch.plan.levels["core"].at == ((0, 0), (2, 2), (1, 0), (0, 2))


def test_a_product_with_one_operand_in_memory():
    @mf.kernel
    def row_sums(a):
        c = mf.empty((a.shape[0], 64), "f32")
        for m, n in mf.grid(m=a.shape[0], n=64):
            total = mf.zeros((m, n))
            for k in mf.loop(k=a.shape[1]):
                total += a[m, k] @ (mf.zeros((k, n)) + 1)
            c[m, n] = total
        return c

    a = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) % 7  # Its sums are exact.
    result = mf.compile(row_sums, a, target="wormhole", baseline="ttnn")(a)
    np.testing.assert_array_equal(result, a @ np.ones((64, 64)))
