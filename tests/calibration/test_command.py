"""`meshfold calibrate` on a user's own chip, whose true constants the test knows."""

import tomllib

import pytest
from support.stages import TWO_BY_TWO, bf16

import meshfold as mf
from meshfold.machine.load import load_machine

MINE = """format = 1
name = "mine"
base = "softhier"  # kept as it is

[chip.array]
shape = [2, 2]
"""
SIDES = (64, 96, 128, 192, 256, 320, 384, 448)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A folder with a machine file, and the times of plans on a chip that takes 900 cycles longer to start."""
    folder, lines = tmp_path_factory.mktemp("measured"), ["source,inputs,plan,time_us"]
    (machine := folder / "mine.toml").write_text(MINE)
    for side in SIDES:
        compiled = mf.compile("matmul", bf16(side, side), bf16(side, 64), target=machine, tune=False)
        compiled.save_plan(folder / f"{side}.json")
        microseconds = compiled.timing.seconds * 1e6 * (1 + 900 / compiled.timing.cycles)
        lines.append(f"matmul,a={side}x{side}:bf16 b={side}x64:bf16,{side}.json,{microseconds}")
    (folder / "times.csv").write_text("\n".join(lines))
    return folder


def test_it_finds_a_constant_and_says_which_it_cannot(call, measured, tmp_path):
    kept = [part for name in ("chip.*", "core.movers.*", "core.matrix.*", "core.data*") for part in ("--keep", name)]
    output = tmp_path / "fitted.toml"
    status, out, err = call("calibrate", measured / "mine.toml", measured / "times.csv", "-o", output, *kept)
    assert status == 0, err
    assert tomllib.loads(output.read_text())["start_cycles"] == pytest.approx(900, rel=0.05)
    assert "# kept as it is" in output.read_text()
    assert "core.vector.cycles.default" in out.partition("cannot determine")[2]
    assert "Errors on the 4 rows left out" in out
    planned = mf.compile("matmul", bf16(96, 96), bf16(96, 64), target=output, plan=measured / "96.json")
    truth = float((measured / "times.csv").read_text().splitlines()[2].rpartition(",")[2])
    assert planned.timing.seconds * 1e6 == pytest.approx(truth, rel=0.03)


def test_a_spreadsheets_table_reads_as_a_clean_one(call, measured):
    clean = (measured / "times.csv").read_text().splitlines()[:3]
    (measured / "clean.csv").write_text("\n".join(clean))
    saved = [line.replace(",", ";") + ";" for line in (clean[0].upper(), *clean[1:], ",,,")]
    (measured / "saved.csv").write_text("\r\n".join(saved), "utf-8-sig")
    first, second = (
        call("calibrate", measured / "mine.toml", measured / f"{x}.csv", "--predict") for x in ("clean", "saved")
    )
    assert first == second and len(first[1].split()) == 2


def test_an_emitted_program_is_timed_as_it_was_planned_with_one_gap(call, tmp_path):
    compiled = mf.compile("matmul", bf16(64, 96), bf16(96, 64), **TWO_BY_TWO)
    (program,) = (path for path in compiled.emit("metalium", tmp_path) if path.name == "program.mlir")
    (tmp_path / "times.csv").write_text(f"program_file,time_us\n{program.relative_to(tmp_path)},1\n")
    status, out, err = call("calibrate", "wormhole", tmp_path / "times.csv", "--predict")
    assert status == 0, err
    assert float(out) == pytest.approx((compiled.timing.cycles + 720) / 1000, abs=0.002)
    assert call("calibrate", "softhier", tmp_path / "times.csv", "--predict")[:2] == (0, "nan\n")


def test_rows_of_another_chip_or_a_larger_grid_have_no_time(call, tmp_path):
    rows = ["chip,grid,program", "blackhole,4x4,2d_mcast", ",11x10,2d_mcast", ",2x2,1d_mcast_in1", ",2x2,1D_MCAST_IN1"]
    (table := tmp_path / "t.csv").write_text("\n".join([rows[0] + ",m,k,n", *(row + ",256,64,64" for row in rows[1:])]))
    status, out, err = call("calibrate", "wormhole", table, "--predict")
    assert status == 0 and out.split()[:2] == ["nan", "nan"] and out.split()[2] == out.split()[3] != "nan", err


def test_a_fitted_file_in_another_folder_finds_its_process(call, measured, tmp_path):
    (tmp_path / "node.toml").write_text('node = "5nm"\nwafer_dollars = 1')
    (machine := tmp_path / "mine.toml").write_text(f'process = "node.toml"\n{MINE}')
    output = tmp_path / "fitted/mine.toml"
    assert call("calibrate", machine, measured / "times.csv", "-o", output, "--keep", "*")[0] == 0
    assert load_machine(output).process.wafer_dollars == 1


def test_a_table_is_never_overwritten(call, measured):
    table, before = measured / "times.csv", (measured / "times.csv").read_text()
    assert call("calibrate", measured / "mine.toml", table, "-o", table)[0] == 2 and table.read_text() == before


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("source,inputs,plan,time_us\n", "has no rows"),
        ("source,inputs,time_us\nmatmul,a=1,2", "has no column plan"),
        ('source,inputs,plan,time_us\nmatmul,a=1,p.json,"1,500"', r"bad.csv:2: time_us is '1,500'"),
        ("source,inputs,plan,time_us\nmatmul,a=1,p.json,1,5", "bad.csv:2: this has 5 cells"),
        ("source,inputs,plan,time_us\nmatmul,a=32x32 b=32x32,gone.json,1", "gone.json"),
        ('source,inputs,plan,time_us,note\nmatmul,a=1,p.json,1,"cold\nmatmul,a=2,p.json,1,', "each quote is closed"),
        ("source,inputs,plan,time_us\nmatmul,a='1,p.json,1", "a quote in its inputs"),
        ("sep=;\n;;\nsource;inputs;plan;time\nmatmul", "has no column time_us"),
        ("program,m,k,n,grid,time_us\n2d_mcast,32,32,32,2,5", "grid is '2'. Give sizes, such as 8x8"),
        ("program,m,k,n,fp32_acc,time_us\n2d_mcast,32,32,32,maybe,5", "Give 1 or 0"),
        ("program,m,k,n,time_us\n2d_mcast,32,32,32,5", "nothing to fit"),
    ],
)
def test_a_bad_table_is_refused_and_nothing_is_written(call, measured, tmp_path, table, message):
    (tmp_path / "bad.csv").write_text(table)
    status, _, err = call("calibrate", measured / "mine.toml", tmp_path / "bad.csv", "-o", tmp_path / "fitted.toml")
    assert status == 2 and message in err and not (tmp_path / "fitted.toml").exists()
