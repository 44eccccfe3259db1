"""What op.py does around its launches: in L1, between imports, and for a card with another grid."""

import subprocess
import sys
from pathlib import Path

import pytest
from stack.install import HERE
from stack.session import named_simulator, run_on_stack
from support.stages import TWO_BY_TWO, bf16, elementwise

import meshfold as mf

OPENING = "import importlib, numpy as np, op, ttnn\ndevice = ttnn.open_device(device_id=0)\n"


def run_beside(folder, text, chip="wormhole", mock=False):
    (script := folder / "script.py").write_text(OPENING + text)
    return run_on_stack(chip, script, mock=mock)


@pytest.mark.quick
def test_a_model_whose_tensors_only_fit_l1_as_an_arena_launches(tmp_path):
    from support.graphs import chain_of_products

    model = chain_of_products(tmp_path, 2048, [2048, 3584, 4096, 4352, 2048])
    mf.compile(model, target="wormhole", tune=False).emit("metalium", tmp_path)
    assert (tmp_path / "op.py").read_text().count("= Resident(arena") >= 2
    finished = run_on_stack("wormhole", HERE / "launch.py", tmp_path, mock=True)
    assert finished.status == 0, finished.output


def test_a_second_emit_is_refused_until_it_is_loaded_and_then_runs(tmp_path):
    for factor in (2, 3):
        kernel = elementwise(lambda x, y, factor=factor: x * factor)
        mf.compile(kernel, bf16(32, 32), bf16(32, 32), **TWO_BY_TWO).emit("metalium", tmp_path / str(factor))
    finished = run_beside(
        tmp_path / "2",
        "import shutil\n"
        "x = op.upload('x', np.ones((32, 32)), device)\n"
        "print('first', op.mapped(x, x).cpu().to_list()[0][0])\n"
        "shutil.copytree(op.HERE / '../3', op.HERE, dirs_exist_ok=True)\n"
        "try:\n    op.mapped(x, x)\nexcept RuntimeError as error:\n    print(error)\n"
        "importlib.reload(op)\n"
        "print('second', op.mapped(x, x).cpu().to_list()[0][0])\n",
    )
    assert all(text in finished.output for text in ("first 2.0", "emitted again", "second 3.0")), finished.output


def test_an_argument_that_crowds_l1_is_refused_with_a_remedy_that_works(tmp_path):
    script = (
        "a = ttnn.allocate_tensor_on_device(ttnn.Shape([4096, 4096]), ttnn.bfloat16, ttnn.TILE_LAYOUT, device, "
        "ttnn.L1_MEMORY_CONFIG)\nop.matmul(a, a)\n"
    )
    a, pin = bf16(4096, 4096), {"blocks.m": 512, "blocks.n": 256, "blocks.k": 128}
    mf.compile("matmul", a, a, target="wormhole", pin=pin, tune=False).emit("metalium", tmp_path)
    refused = run_beside(tmp_path, script, mock=True)
    assert refused.status == 1 and "--set core.memory.reserved=" in refused.output, refused.output
    reserved = int(refused.output.rpartition("core.memory.reserved=")[2].split(".")[0])
    mf.compile("matmul", a, a, target="wormhole", set={"core.memory.reserved": reserved}).emit("metalium", tmp_path)
    finished = run_beside(tmp_path, script, mock=True)
    assert finished.status == 0, finished.output


def test_arguments_that_lie_elsewhere_than_planned_are_moved_with_a_warning(tmp_path):
    @mf.kernel
    def add_to(x, total):
        for m, n in mf.grid(m=64, n=64):
            total[m, n] = total[m, n] + x[m, n]

    a = bf16(64, 64)
    mf.compile(add_to, a, a, layout={"x": "l1", "total": "l1"}, **TWO_BY_TWO).emit("metalium", tmp_path)
    finished = run_beside(
        tmp_path,
        "x, total = (ttnn.Tensor(list(map(float, np.arange(4096) // 64 * factor)), [64, 64], ttnn.bfloat16, "
        "ttnn.TILE_LAYOUT, device, ttnn.DRAM_MEMORY_CONFIG) for factor in (1, 2))\n"
        "op.add_to(x, total)\n"
        "print('right', (np.array(total.cpu().to_list()).T == 3 * np.arange(64)).all())\n",
    )
    assert "the time will differ" in finished.output and "right True" in finished.output, finished.output


def test_a_card_with_fewer_cores_names_its_preset(tmp_path):
    a = bf16(13 * 32, 10 * 32)
    mf.compile(elementwise(mf.maximum), a, a, target="blackhole", pin={"fold": "n:10 m:13"}).emit("metalium", tmp_path)
    finished = run_on_stack("blackhole-120", HERE / "launch.py", tmp_path, mock=True)
    assert finished.status == 1 and "-t blackhole-120" in finished.output, finished.output


@pytest.mark.parametrize("layout", ["dram", "l1"])
def test_the_device_clears_what_no_launch_writes(layout, tmp_path):
    @mf.kernel
    def upper_half(x):
        y = mf.empty((64, 64), x.dtype)
        for m, n in mf.grid(m=32, n=64):
            y[m, n] = x[m, n]
        return y

    mf.compile(upper_half, bf16(32, 64), layout={"out": layout}, **TWO_BY_TWO).emit("metalium", tmp_path)
    finished = run_beside(
        tmp_path,
        "ttnn.zeros = None\n"
        "ttnn.Tensor([7.0] * 4096, [64, 64], ttnn.bfloat16, ttnn.TILE_LAYOUT, device, op.memory_config('out'))\n"
        "y = op.upper_half(op.upload('x', np.ones((32, 64)), device))\n"
        "print('sums', np.array(y.cpu().to_list()).reshape(2, -1).sum(1).tolist())\n",
    )
    assert "sums [2048.0, 0.0]" in finished.output, finished.output


@pytest.mark.quick
def test_the_runner_exits_with_its_scripts_status(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, ttnn\n"
        "sys.exit(ttnn.open_device(device_id=0).compute_with_storage_grid_size().y + int(sys.argv[1]))"
    )
    command = [sys.executable, Path(__file__).with_name("run.py"), "wormhole", "--mock", script, "30"]
    assert subprocess.run(command, capture_output=True).returncode == 38


def test_code_that_a_core_cannot_hold_is_refused_when_it_is_emitted_or_else_launched(tmp_path):
    def unrolled(steps):
        def chain(x, y):
            for _ in range(steps):
                x = x * y - y
            return x

        return mf.compile(elementwise(chain), bf16(256, 256), bf16(256, 256), **TWO_BY_TWO)

    with pytest.raises(mf.Error, match=r"groups of operations take at least .* a core has 70,656"):
        unrolled(30).emit("metalium", tmp_path)
    for steps, status in ((28, 1), (15, 0)):
        unrolled(steps).emit("metalium", tmp_path)
        finished = run_on_stack("wormhole", HERE / "launch.py", tmp_path, mock=True)
        assert finished.status == status == ("more than a core holds" in finished.output), finished.output


def test_the_check_claims_nothing_on_a_card_that_executes_nothing(tmp_path):
    mf.compile(elementwise(lambda x, y: x * y), bf16(32, 32), bf16(32, 32), **TWO_BY_TWO).emit("metalium", tmp_path)
    finished = run_on_stack("wormhole", tmp_path / "op.py", mock=True)
    assert finished.status == 0 and "NOT CHECKED" in finished.output and "matches" not in finished.output


@pytest.mark.quick
def test_an_index_outside_its_tensor_is_skipped_and_raised_once(tmp_path):
    mf.compile("embedding", mf.Tensor((4,), "i32"), bf16(10, 32), **TWO_BY_TWO).emit("metalium", tmp_path)
    finished = run_beside(
        tmp_path,
        "table = op.upload('table', np.arange(10)[:, None] + np.zeros(32), device)\n"
        "for ids in ([1, 10, 2, 3], [1, -1, 2, 3], [9, 0, 2, 3]):\n"
        "    try:\n        print(op.download(op.embedding(op.upload('ids', ids, device), table))[:, 0].tolist())\n"
        "    except IndexError as error:\n        print(error)\n",
    )
    assert finished.output.count("an index into table is outside it") == 2, finished.output
    assert "[9.0, 0.0, 2.0, 3.0]" in finished.output


def test_a_trace_replays_on_new_inputs(tmp_path):
    if not named_simulator("wormhole"):
        pytest.skip("a trace needs fast dispatch, which wolfpine lacks, and ttnn cannot capture one on a mock card")
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Embedding(10, 32), torch.nn.Linear(32, 32)).bfloat16()
    mf.compile(module, torch.zeros(4, dtype=torch.long), **TWO_BY_TWO).emit("metalium", tmp_path)
    (script := tmp_path / "script.py").write_text(
        "import op, ttnn\n"
        "device = ttnn.open_device(device_id=0, trace_region_size=1 << 20)\n"
        "weights, ids = op.load_weights(device), op.upload('input', [0, 0, 0, 0], device)\n"
        "trace = op.Trace(ids, **weights)\n"
        "op.write('input', [3, 1, 4, 1], ids)\n"
        "replayed = op.download(trace.replay())\n"
        "print('same', (replayed == op.download(op.ENTRY(ids, **weights))).all(), 'rows', len(set(replayed[:, 0])))\n"
    )
    finished = run_on_stack("wormhole", script)
    assert "same True rows 3" in finished.output, finished.output


def test_record_writes_a_table_that_calibrate_takes(call, tmp_path):
    """wolfpine has no traces, so the launches that one would hold run as they are captured."""
    mf.compile("matmul", bf16(32, 32), bf16(32, 32), **TWO_BY_TWO).emit("metalium", folder := tmp_path / "out")
    (script := folder / "script.py").write_text(
        "import time, check, op, ttnn\n"
        "opened = ttnn.open_device\n"
        "ttnn.open_device = lambda device_id, trace_region_size: opened(device_id=device_id)\n"
        "ttnn.begin_trace_capture = ttnn.end_trace_capture = ttnn.release_trace = lambda *arguments: 0\n"
        "ttnn.execute_trace, check.TRACED = lambda *arguments, blocking: time.sleep(0.01), 2\n"
        f"raise SystemExit(check.main(op, ['--repeats', '0', '--record', {str(tmp_path / 'times.csv')!r}]))\n"
    )
    finished = run_on_stack("wormhole", script)
    assert finished.status == 0, finished.output
    heading, row = (tmp_path / "times.csv").read_text().split()
    assert heading == "program_file,time_us" and float(row.partition(",")[2]) > 0
    status, out, err = call("calibrate", "wormhole", tmp_path / "times.csv", "--predict")
    assert status == 0 and float(out) > 0, err
