"""Input as people really give it, the limits, and a cache and a terminal that misbehave."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import cases, machines, sweeps
from support.cases import normal
from support.mutations import mutants
from support.runs import examples

import meshfold as mf
from meshfold.driver.inputs import parse_input
from meshfold.explore.points import read_sweep
from meshfold.machine.load import load_machine, machine_text, parse_machine
from meshfold.plan import file as plan_file
from meshfold.plan.legality import check_plan
from meshfold.simulator.timing import loop

SMALL = {"target": "wormhole", "set": {"chip.array.shape": [2, 2]}, "tune": False}
A = mf.Tensor((96, 96), "bf16")
SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_windows_saves_them(tmp_path, form):
    machine, plan = tmp_path / "ma puce é.toml", tmp_path / "mon plan é.json"
    machine.write_text(text := machines.TEXTS["ring"])
    clean = mf.compile("matmul", A, A, target=machine, tune=False)
    clean.save_plan(plan)
    machine.write_bytes(SAVED[form](text))
    plan.write_bytes(SAVED[form](plan.read_text()))
    assert mf.compile("matmul", A, A, target=machine, plan=plan).timing == clean.timing


@pytest.mark.parametrize("text", ["4096X4096:BF16", "4096 x 4096 : bfloat16", "4_096x4096:torch.bfloat16"])
def test_tensors_as_people_type_them(text):
    assert parse_input("a", text) == parse_input("a", "4096x4096:bf16")


@pytest.mark.parametrize("text", ["2,1", "[2, 1]", "(2, 1)"])
def test_lists_as_people_type_them(text):
    assert parse_input("stride", text) == (2, 1)


@pytest.mark.parametrize("kind", ["machine", "plan", "sweep", "input"])
def test_damaged_text_is_read_or_refused(kind, tmp_path):
    plan = mf.compile("matmul", A, A, **SMALL)._launches[0] if kind == "plan" else None
    text, read = {
        "machine": lambda: (machine_text("xdna2"), lambda text: parse_machine(text, "m.toml")),
        "plan": lambda: (
            plan_file.to_json([plan.plan]),
            lambda text: [check_plan(plan.problem, each) for each in plan_file.from_json(text, "p.json")],
        ),
        "sweep": lambda: (sweeps.SWEEP, lambda text: read_sweep(sweeps.written(tmp_path, text))),
        "input": lambda: ("4_096 x 8 : i32 : 0 .. 9", lambda text: parse_input("x", text)),
    }[kind]()
    refused = 0
    for damaged in mutants(re.sub("#.*", "", text), examples(40)):
        try:
            read(damaged)
        except mf.Error:
            refused += 1
    assert refused


def test_a_machine_may_build_on_a_preset(tmp_path):
    (path := tmp_path / "mine.toml").write_text('base = "wormhole"\n[core.memory]\nsize = "1.5 MiB"')
    mine, base = load_machine(path), load_machine("wormhole")
    assert (mine.memory("core").size, mine.matrix, mine.header.calibrated) == (3 << 19, base.matrix, ())


@pytest.mark.parametrize(
    ("source", "tensors", "target"),
    [("softmax", [A], "wormhole"), ("matmul", [A, A], "softhier"), ("matmul", [A, A], "wormhole-n300")],
)
def test_a_plan_that_is_not_legal_elsewhere_is_refused(source, tensors, target):
    plan = mf.compile("matmul", A, A, **SMALL, pin={"blocks.m": 32, "moves.a.mover": "reader"}).plan
    with pytest.raises(mf.Error, match=r"unknown|must|Use"):
        mf.compile(source, *tensors, target=target, plan=plan)


def test_a_plan_for_another_shape_is_right_or_refused():
    large = mf.Tensor((4096, 4096), "bf16")
    plan = mf.compile("matmul", large, large, target="wormhole", tune=False, accumulate="bf16").plan
    with pytest.raises(mf.Error, match=r"short|pitch"):
        mf.compile("matmul", *[mf.Tensor((8192, 8192), "f32")] * 2, target="wormhole", plan=plan)


@pytest.mark.parametrize("steering", [SMALL, {"target": "cpu", "tune": False}], ids=["wormhole", "cpu"])
def test_special_values_and_arrays_behave_as_in_numpy(steering):
    x = normal((40, 140), "f32")[::-1, ::2]
    x[1, 3], x[2, 5], x[3, 7], x[4] = np.nan, np.inf, -np.inf, -np.inf
    x.flags.writeable = False
    with np.errstate(all="ignore"):
        expected = cases.softmax(x.astype(float)), x.astype(float) @ x.T
    np.testing.assert_allclose(mf.compile("softmax", x, **steering)(x), expected[0], rtol=2**-17)
    np.testing.assert_allclose(mf.compile("matmul", x, x.T, **steering)(x, x.T), expected[1], atol=2**-13)
    one = np.full((1, 1), 3, np.float32)
    assert mf.compile("matmul", one, one, **steering)(one, one) == 9
    with pytest.raises(mf.Error, match="1 or more"):
        mf.compile("softmax", np.zeros((0, 4), np.float32), **steering)


@mf.kernel
def count_into(a, b, exp, out):
    for i in mf.grid(i=a.shape[0]):
        out[i] = mf.where(a[i] + b[i] > 1, exp, a[i] - b[i] - b[i])


@pytest.mark.parametrize("steering", [SMALL, {"target": "cpu", "tune": False}], ids=["wormhole", "cpu"])
def test_truths_count_as_numbers_and_nan_is_a_scalar(steering):
    a, b, out = np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool), np.zeros(4, np.float32)
    mf.compile(count_into, a, b, np.nan, out, **steering)(a, b, float("nan"), out)
    np.testing.assert_array_equal(out, [0, -2, 1, np.nan])


def test_arguments_that_would_be_misread_are_refused():
    a, out = np.ones(4, bool), np.zeros(4, np.float32)
    with pytest.raises(mf.Error, match="pass it by position"):
        mf.compile(count_into, a, a, exp=1.0, out=out, **SMALL)
    compiled = mf.compile(count_into, a, a, 1.0, out, **SMALL)
    for array, cause in ((np.lib.stride_tricks.as_strided(out, strides=(0,)), "broadcast"), (a.view(), "compiled for")):
        with pytest.raises(mf.Error, match=cause):
            compiled(a, a, 1.0, array)
    with pytest.raises(mf.Error, match="shares memory with a"):
        compiled(out.view(bool)[:4], a, 1.0, out)
    out.flags.writeable = False
    with pytest.raises(mf.Error, match="read-only"):
        compiled(a, a, 1.0, out)


def capped():
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))


def test_past_each_limit_comes_a_quick_refusal(tmp_path):
    (tmp_path / "large.toml").write_bytes(b"#" * (17 << 20))
    (tmp_path / "deep.toml").write_text("a = " + "[" * 100_000)
    (tmp_path / "deep.json").write_text("[" * 100_000)
    (tmp_path / "dotted.toml").write_text("a." * 100_000 + "b = 1")
    (tmp_path / "nested.toml").write_text("a = " + "{ a = " * 50 + "1" + " }" * 50)
    (tmp_path / "long.json").write_text("9" * 5000)
    np.save(tmp_path / "rank9.npy", np.ones((1,) * 9, np.float32))
    attempts = {
        "plan softmax -t softhier -i x=8x8:f32 --set chip.array.shape=1024x1024": "the limit is 65,536",
        "plan softmax -t softhier -i x=8x8:f32 --set chip.array.shape=1024x2": "the limit is 300 a side",
        "plan softmax -t wormhole -i x=rank9.npy": "the limit is 8",
        "plan softmax -t dotted.toml -i x=8x8:f32": "over 32 parts",
        "plan softmax -t nested.toml -i x=8x8:f32": "nested over 32",
        "plan softmax -t wormhole -i x=8x8:f32 --plan long.json": "not valid JSON",
        "plan softmax -t wormhole -i x=1x1x1x1x1x1x1x1x1:f32": "the limit is 8",
        "plan softmax -t wormhole -i x=9999999999999x8:f32": "1 to 2,147,483,648",
        "plan softmax -t large.toml -i x=8x8:f32": "over the limit",
        "plan softmax -t deep.toml -i x=8x8:f32": "not valid TOML",
        "plan softmax -t wormhole -i x=8x8:f32 --plan deep.json": "not valid JSON",
        "run matmul -t softhier -i a=65536x65536:fp8 -i b=65536x65536:fp8": "its limit is",
    }
    script = (
        "import sys\nfrom meshfold.cli import main\nfor line in sys.stdin:\n    sys.argv[1:] = line.split()\n"
        "    try: main()\n    except SystemExit as stop: print('status', stop.code, file=sys.stderr)"
    )
    finished = subprocess.run(
        [sys.executable, "-c", script], input="\n".join(attempts), text=True, capture_output=True, cwd=tmp_path,
        preexec_fn=capped, check=True,
    )  # fmt: skip
    for message, printed in zip(attempts.values(), finished.stderr.split("status 2\n")[:-1], strict=True):
        assert message in printed


@pytest.mark.slow
def test_the_cache_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    first = mf.compile("matmul", A, A, **SMALL).timing
    (entry,) = Path(os.environ["MESHFOLD_CACHE"]).glob("plans/*")
    whole = entry.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"", b"[]", whole.replace(b'"depth": ', b'"depth": 9'), b'{"plans": 1}'):
        entry.write_bytes(damaged)
        assert mf.compile("matmul", A, A, **SMALL).timing == first
    monkeypatch.setenv("MESHFOLD_CACHE", str(entry / "below a file"))
    assert mf.compile("matmul", A, A, **SMALL).timing == first


def test_the_simulator_is_compiled_again_only_if_its_file_is_damaged(tmp_path, monkeypatch):
    home, built = shutil.copytree(loop._HERE, tmp_path / "timing", ignore=shutil.ignore_patterns("__pycache__")), []
    monkeypatch.setattr(loop, "_HERE", home)
    monkeypatch.setattr(loop, "_translated", lambda *given: built.append(given) or "define void @f() { ret void }")
    code = loop._object_code(None, "")
    assert (loop._object_code(None, ""), len(built)) == (code, 1)
    (entry,) = home.rglob("*.code")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (loop._object_code(None, ""), len(built)) == (code, 2)
    shutil.rmtree(entry.parent)
    entry.parent.touch()  # No folder can be made there now, so the cache folder is used.
    assert (loop._object_code(None, ""), loop._object_code(None, ""), len(built)) == (code, code, 3)


def test_a_later_run_needs_no_numba():
    mf.compile("softmax", A, **SMALL)
    script = "import sys, meshfold as mf; sys.modules['numba'] = None\n"
    script += "mf.compile('softmax', mf.Tensor((8, 8), 'f32'), target='wormhole')"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_writers_that_race_or_are_killed_leave_a_whole_file(tmp_path):
    script = (
        "import sys, pathlib\nfrom meshfold.support.files import write_atomically\n"
        "while True: write_atomically(pathlib.Path(sys.argv[1]), '[' + (sys.argv[2] + ',') * 200_000 + '0]')"
    )
    path = tmp_path / "entry.json"
    writers = [subprocess.Popen([sys.executable, "-c", script, path, digit]) for digit in "12"]
    try:
        while not path.exists():
            time.sleep(0.01)
        seen = [set(json.loads(path.read_text())) for _ in range(20)]
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert all(values in ({0, 1}, {0, 2}) for values in [*seen, set(json.loads(path.read_text()))])


def test_ctrl_c_ends_a_search():
    script = "import sys\nimport meshfold.cli.commands\nfrom meshfold.cli import main\nprint(flush=True)\nmain()"
    arguments = "plan matmul -t softhier -i a=16384x16384:fp8 -i b=16384x16384:fp8".split()  # noqa: SIM905
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:  # fmt: skip
        process.stdout.readline()
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        printed, complaint = process.communicate()
    assert (process.returncode, printed, "Traceback" in complaint) == (130, "", False)


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "meshfold.frontends.graph.importers.onnx_model", raising=False)
    monkeypatch.delattr("meshfold.frontends.graph.importers.onnx_model", raising=False)
    with pytest.raises(mf.Error, match=r"pip install 'meshfold\[onnx\]'"):
        mf.compile("model.onnx", target="wormhole")
