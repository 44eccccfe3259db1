"""Files that users stored with a release open whole."""

import csv
import json
import re
import shutil
import tomllib

import numpy as np
import pytest
from support.released import FILES, PLANS

from meshfold.lowering.pipeline import STAGES
from meshfold.machine.load import load_machine
from meshfold.machine.schema import parse_size
from meshfold.support.documents import flatten, parse_sides

PASSES = (
    *("specialize", "schedule-compute", "share-buffers", "distribute", "merge-partials"),
    *("insert-transfers", "order-signals", "assign-addresses", "split-engines"),
)
KERNELS = sorted(path.name for path in (FILES / "mlir").iterdir())


def as_read(value):
    """Sizes and shapes may be written as text."""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+ [KMGT]i?B", value):
        return parse_size(value)
    return list(map(int, parse_sides(value))) if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value) else value


@pytest.mark.parametrize("path", sorted((FILES / "machines").iterdir()), ids=lambda path: path.stem)
def test_a_machine_keeps_every_key(path):
    machine = load_machine(path)
    levels = {name: level.model_dump(mode="json") for name, level in machine.levels.items()}
    loaded = dict(flatten(machine.header.model_dump(mode="json") | levels))
    for key, value in flatten(tomllib.loads(path.read_text())):
        is_expanded = key == "base" or value == {} or (key.endswith(".banks") and isinstance(value, str))
        assert is_expanded or loaded[key] == as_read(value), key


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_replays_with_every_decision_and_the_right_values(name, call, tmp_path):
    stored, path = PLANS[name], FILES / "plans" / f"{name}.json"
    if name == "model":
        pytest.importorskip("onnx")
    status, out, err = call(
        "run", *stored.arguments, "--plan", path, "--no-tune", "--json", "--save", tmp_path / "v.npz"
    )
    if name == "native" and "this computer lacks" in err:
        pytest.skip("this computer has no AVX2")
    assert status == 0, err
    replayed = json.loads(out)["plan"]["launches"]
    for old, new in zip(json.loads(path.read_text())["launches"], replayed, strict=True):
        assert dict(flatten(old)).items() <= dict(flatten(new)).items()

    saved = dict(np.load(tmp_path / "v.npz"))
    result = saved.pop("out0")
    expected = stored.expected(**{key: x.astype(float) if x.dtype.kind == "f" else x for key, x in saved.items()})
    # The result and an attention's weights are each rounded to bf16 at worst.
    assert np.linalg.norm(result - expected) < 2 * 2**-8 * np.linalg.norm(expected)


def test_a_half_finished_sweep_resumes(call, tmp_path):
    folder = shutil.copytree(FILES / "sweep/half-finished", tmp_path / "out")
    kept = {path: path.read_bytes() for path in folder.glob("points/*")}
    status, _, err = call("explore", FILES / "sweep/sweep.toml", "-o", folder, "--workers", 1)
    assert status == 0, err
    assert kept == {path: path.read_bytes() for path in kept}
    with (FILES / "sweep/results.csv").open() as old_file, (folder / "results.csv").open() as new_file:
        for old, new in zip(csv.DictReader(old_file), csv.DictReader(new_file), strict=True):
            assert old.keys() <= new.keys()
            assert list(old.items())[:3] == list(new.items())[:3]
            assert bool(old["reason"]) == bool(new["reason"])
            assert int(old["bound_cycles"] or 0) <= int(new["bound_cycles"] or 0)  # It may count more of the work.


def operations(text):
    """Each line, less the names of values and the source's locations."""
    return [re.sub(r"%\w+| loc\(.*?\)", "", line).strip() for line in text.strip().splitlines()]


@pytest.mark.parametrize(
    "path", sorted(FILES.glob("mlir/*/*.mlir")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_mlir_text_reads_back_whole(path, call):
    status, out, err = call("opt", path)
    assert status == 0, err
    assert operations(out) == operations(path.read_text())


@pytest.mark.parametrize("name", KERNELS)
def test_a_stored_kernel_lowers_by_the_released_passes(name, call):
    target, plan = PLANS[name].arguments[2], FILES / "plans" / f"{name}.json"

    def lowered(stages):
        passes = ",".join(["simplify", "infer-combines", *stages])
        return call("opt", FILES / "mlir" / name / "kernel.mlir", "-t", target, "--plan", plan, "-p", passes)

    status, out, err = lowered(PASSES)
    assert status == 0 and "flow.engine" in out, err
    assert operations(out) == operations(lowered(STAGES[1:])[1])


def test_half_lowered_text_takes_the_remaining_passes(call):
    path, target = FILES / "mlir/attention/half-lowered.mlir", PLANS["attention"].arguments[2]
    status, out, err = call("opt", path, "-t", target, "-p", ",".join(PASSES[4:]))
    assert status == 0, err
    assert len(re.findall("flow.engine", out)) == 3


def test_a_model_whose_kernel_had_no_limits_replays(call, tmp_path):
    pytest.importorskip("onnx")
    flags = ("-t", "wormhole", "--set", "chip.array.shape=2x2", "--save", tmp_path / "v.npz", "--json")
    status, out, err = call("run", FILES / "sum.onnx", "--plan", FILES / "plans/sum.json", *flags)
    assert status == 0 and len(json.loads(out)["plan"]["launches"]) == 1, err
    x, total = np.load(tmp_path / "v.npz").values()
    np.testing.assert_allclose(total[0], x.astype(float).sum(0), atol=20 * 2**-24 * np.abs(x).sum(0).max())


def test_a_plan_for_a_torch_model_whose_parameters_were_constants_replays():
    torch = pytest.importorskip("torch")
    model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval(), torch.randn(1, 3, 8, 8)
    torch.compiler.reset()
    options = {"target": "wormhole", "set": {"chip.array.shape": "2x2"}, "plan": FILES / "plans/torch.json"}
    run = torch.compile(model, backend="meshfold", options=options)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(run(x), model(x), rtol=2**-16, atol=2**-16)  # Sums of 27 terms of size 1.
            model[1].running_mean.data += 1
