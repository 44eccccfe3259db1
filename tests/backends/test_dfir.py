"""Emitted Dataflow IR, executed from its text by an interpreter that shares nothing with the compiler."""

import os
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from support import library, machines
from support.cases import Case, case, normal
from support.devices import EXTRA_LEVEL, TWO_CORES, device
from support.dfir import Broken, execute
from support.dfir_cases import emitted, executed
from support.plans import draw_plan
from support.runs import best

import meshfold as mf
from meshfold.backends.dfir.text import from_text, to_text
from meshfold.errors import Error, Infeasible
from meshfold.library import KERNELS
from meshfold.lowering.pipeline import lower
from meshfold.machine.load import parse_machine
from meshfold.plan.problem import Problem

EXAMPLES = int(os.environ.get("MESHFOLD_EXAMPLES", 2))
SMALL = {"target": "spyre", "set": {"chip.array.shape": [2, 1], "chip.memory.banks": [[0, 0]]}}
NARROW = {"signals": "ordered", "core.datapath.tile": [1, 8], "core.datapath.count": 3}
NARROW |= {"core.datapath.units": ["LU", "VU", "SU"]}
MACHINES = {
    "spyre": lambda: machines.machine("small-spyre"),
    "extra-level": lambda: device(EXTRA_LEVEL),
    "mesh": lambda: parse_machine(machines.TEXTS["mesh"], "mesh", NARROW | {"chip.networks.net.reduction": False}),
    "sub-cores": lambda: parse_machine(machines.TEXTS["sub-cores"], "sub-cores", NARROW),
}


def draw_case(draw, lanes):
    name = draw(st.sampled_from(["matmul", "matmul", "attention", "softmax", "rms_norm"]))
    dtype, m = draw(st.sampled_from(["f16", "bf16", "f32"])), draw(st.integers(1, 9))
    n, k = (draw(st.integers(0, 2)) * lanes + draw(st.sampled_from([lanes, 1, 5])) for _ in range(2))
    if name == "matmul":
        flipped, extras = draw(st.booleans()), draw(st.sampled_from([{}, {"bias": (n,), "activation": "relu"}]))
        return case(name, dtype, a=(m, k), b=(n, k) if flipped else (k, n), transpose_b=flipped, **extras)
    if name == "attention":
        return case(name, dtype, q=(1, 2, m, 5), k=(1, 1, n, 5), v=(1, 1, n, 5), causal=draw(st.booleans()))
    return case(name, dtype, x=(m, n), **({"weight": (n,)} if name == "rms_norm" else {}))


@pytest.mark.parametrize("name", MACHINES)
@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
@pytest.mark.slow
def test_any_legal_plan_executes_to_numpys_values(name, tmp_path_factory, data):
    machine = MACHINES[name]()
    example = draw_case(data.draw, machine.tile[1])
    problem = Problem.of(example.kernel, machine)
    plan = draw_plan(data.draw, problem)
    try:
        program = lower(problem, plan)
    except Infeasible:
        reject()
    if any(home.level != machine.home for home in program.homes.values()):
        reject()
    folder = emitted(problem, plan, program, tmp_path_factory.mktemp(name))
    for seed in range(3):
        assert executed(example, machine, folder, seed=seed).ok, plan


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    example = case("attention", "f16", q=(1, 1, 8, 8), k=(1, 1, 200, 8), v=(1, 1, 200, 8))
    pins = {"fold": "m:2", "blocks.m": 2, "blocks.n": 64, "moves.k.share": "forward", "moves.k.hold": ""}
    problem, trial = best(example, "small-spyre", pins)
    return example, problem.machine, emitted(problem, trial.plan, trial.program, tmp_path_factory.mktemp("attention"))


@pytest.mark.parametrize("slow", ["MNILU", "L1LU-CL1", "SFU", "L1SU-CL0", "MNISU", "C1-"])
def test_attention_is_right_whichever_unit_lags(attention, slow):
    assert executed(*attention, slow=slow).ok


def test_the_interpreter_notices_missing_signals(attention, tmp_path):
    example, machine, folder = attention
    (tmp_path / "global.mlir").write_text((folder / "global.mlir").read_text())
    text = (folder / "local-schedule-0.mlir").read_text()
    (tmp_path / "local-schedule-0.mlir").write_text(re.sub(r".*dataflow\.sync_.*\n", "", text))
    assert not executed(example, machine, tmp_path, slow="MNILU").ok
    (tmp_path / "local-schedule-0.mlir").write_text(re.sub(r".*dataflow\.sync_send.*\n", "", text, count=1))
    with pytest.raises(Broken, match="deadlock"):
        executed(example, machine, tmp_path)


def test_the_text_reads_back(attention):
    for file in attention[2].glob("*.mlir"):
        text = re.sub(r"//.*\n", "", file.read_text())
        assert len(to_text(from_text(text)).splitlines()) == len(text.splitlines())


def test_each_engine_has_one_program(attention):
    text = (attention[2] / "local-schedule-0.mlir").read_text()
    units = [re.findall(r"%C\d_(\w+)", members) for members in re.findall(r"program_unit .*\((.*)\)", text)]
    corelets = [[f"{unit}_CL0", f"{unit}_CL1"] * 2 for unit in ("L1LU", "SFU", "L1SU")]
    assert units == [["MNILU"] * 2, ["MNISU"] * 2, *corelets]


@pytest.mark.parametrize("name", ["rope", "max_pool2d"])
def test_windows_with_halos_and_masks(name, tmp_path):
    kernel, arguments, expected = library.CASES[name]()
    example = Case(KERNELS[kernel].trace(arguments), arguments, expected)
    problem, trial = best(example, device(TWO_CORES))
    assert executed(example, problem.machine, emitted(problem, trial.plan, trial.program, tmp_path)).ok


@mf.kernel
def many_functions(x, y):
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        size = abs(x[m, n]) + 1
        y[m, n] = mf.where(x[m, n] < 0, mf.sqrt(size) / mf.sigmoid(x[m, n]), mf.log(size) * (m + 2 * n))


def test_functions_that_take_several_operations(tmp_path):
    x, y = normal((3, 70), "f32"), np.zeros((3, 70), np.float32)
    mf.compile(many_functions, x, y, target="examples/spyre/device.mlir").emit("dfir", tmp_path)
    execute(tmp_path, device(TWO_CORES), {"x": x, "y": y})
    (m, n), exact = np.indices(x.shape), x.astype(np.float64)
    expected = np.where(x < 0, np.sqrt(abs(exact) + 1) * (1 + np.exp(-exact)), np.log(abs(exact) + 1) * (m + 2 * n))
    # Ten roundings of f32, and one of `size` that the logarithm does not shrink.
    assert (abs(y - expected) <= 2.0**-24 * (10 * abs(expected) + m + 2 * n)).all()


def test_what_the_dialects_lack_is_refused_by_name_and_still_runs(tmp_path):
    @mf.kernel
    def sine(x):
        y = mf.empty(x.shape, x.dtype)
        for m, n in mf.grid(m=4, n=8):
            y[m, n] = mf.sin(x[m, n])
        return y

    compiled = mf.compile(sine, a := normal((4, 8), "f16"), **SMALL)
    with pytest.raises(Error, match=r"test_dfir\.py:\d+: Dataflow IR cannot express the function sin"):
        compiled.emit("dfir", tmp_path)
    assert not list(tmp_path.glob("*.mlir"))
    np.testing.assert_allclose(compiled(a), np.sin(a.astype(float)), atol=2.0**-10)


@pytest.mark.parametrize(("old", "new"), [("FETCH", "LOAD"), ("VRF", "SPAD")])
def test_two_units_of_one_kind_are_refused(old, new, tmp_path):
    problem, trial = best(case("softmax", x=(2, 8)), device(TWO_CORES.replace(f'"{old}"', f'"{new}"')))
    with pytest.raises(Error, match=f"(?i)two units or memories named {new}"):
        emitted(problem, trial.plan, trial.program, tmp_path)


def test_a_machine_with_named_signals_is_refused(tmp_path):
    example = case("softmax", x=(8, 8))
    problem, trial = best(example, "mesh")
    with pytest.raises(Error, match="signals carry no names"):
        emitted(problem, trial.plan, trial.program, tmp_path)
