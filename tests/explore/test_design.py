"""Ranges, limits, the optimiser and the claims. A formula stands in for the planner, so that the answers are known."""

import csv
import itertools
import math
import shlex

import pytest
from support.sweeps import rows_of, written

import meshfold as mf
from meshfold.explore import optimiser, page
from meshfold.explore.claims import effects, front
from meshfold.explore.confirm import confirm
from meshfold.explore.file import parse_sweep
from meshfold.explore.optimiser import optimise
from meshfold.explore.planning import Row
from meshfold.explore.points import read_sweep
from meshfold.explore.study import Study
from meshfold.explore.sweep import explore
from meshfold.machine.load import load_machine
from meshfold.machine.silicon import silicon_of

HEAD = 'machine = "tpu-v3"\n[workloads.w]\nsource = "softmax"\ninputs.x = "8x8:f32"\n'
LANES, PORT, HOPS = "core.vector.lanes", "chip.memory.bytes_per_cycle", "chip.networks.fabric.hop_cycles"
A_MILLION = f'[vary]\n"{LANES}" = {{ from = 1, to = 1000 }}\n"{PORT}" = {{ from = 1, to = 1000 }}\n'


def study_of(folder, text, seconds):
    planned = []

    def plan(points, doing):
        planned.extend(points)
        return [Row(x.name, x.fields, seconds=seconds(x), estimated_joules=1.0, plan=repr(x.fields)) for x in points]

    return Study(read_sweep(written(folder, HEAD + text)), plan), planned


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("from = 2, to = 4", [2, 3, 4]),
        ("from = 8, to = 40, factor = 2", [8, 16, 32]),
        ("from = 0.7, to = 1.0, step = 0.1", [0.7, 0.8, 0.9, 1.0]),
        ('from = "512 KiB", to = "1.5 MiB", step = "512 KiB"', ["512 KiB", "1 MiB", "1536 KiB"]),
        ('from = "2x4", to = [4, 8], factor = 2', ["2x4", "2x8", "4x4", "4x8"]),
        ("from = 4_000_000_000, to = 4_000_000_001", [4_000_000_000, 4_000_000_001]),
        ("from = 1, to = 1000, factor = 10", [1, 10, 100, 1000]),
    ],
)
def test_a_range(given, values):
    assert parse_sweep(f"{HEAD}[vary]\na.b = {{ {given} }}", "").vary == {"a.b": values}


def test_a_machines_own_max_is_no_range():
    assert parse_sweep(f"{HEAD}[vary]\nreductions.max = [85, 40]", "").vary == {"reductions.max": [85, 40]}


@pytest.mark.parametrize("goal", ["", "[goal]\npoints = 1"])
def test_a_limit_that_nothing_meets_is_named_with_the_least_that_any_had(tmp_path, goal):
    text = f'{HEAD}[vary]\n"{LANES}" = [128, 64]\n[limits]\narea_mm2 = 1\ndollars = 1e6\n{goal}'
    least = silicon_of(load_machine("tpu-v3", {LANES: 64})).area_mm2
    said = explore(written(tmp_path, text), tmp_path / "out", processes=1)
    for told in (said, (tmp_path / "out/index.html").read_text()):
        assert f"limits.area_mm2 is 1, and the least that any had is {least:.5g}. Raise" in told
        assert "limits.dollars" not in told


def test_a_workload_that_no_machine_runs_has_a_reason(tmp_path):
    text = f'{HEAD}pin.nonsense = 1\n[vary]\n"{LANES}" = [64]'
    assert "nonsense" in explore(written(tmp_path, text), tmp_path / "out", processes=1)


def test_a_search_gives_up_a_limit_that_nothing_meets(tmp_path, monkeypatch):
    monkeypatch.setattr(optimiser, "_VAIN_ASKS", 12)
    monkeypatch.setattr(optimiser, "_LOOKS_FOR_A_BATCH", 5)
    study, planned = study_of(tmp_path, f"{A_MILLION}[limits]\narea_mm2 = 1\n[goal]\npoints = 100_000", None)
    optimise(study)
    least = silicon_of(load_machine("tpu-v3", {LANES: 1, PORT: 1})).area_mm2
    assert not planned and f"the least that any had is {least:.5g}." in study.why_none_fits(("w",))


def test_the_largest_sweep_starts_planning_before_it_has_seen_every_machine(tmp_path, monkeypatch):
    def interrupt(point):
        raise InterruptedError

    monkeypatch.setattr("meshfold.explore.study._MACHINES_AT_ONCE", 7)
    study, _ = study_of(tmp_path, A_MILLION, interrupt)
    designs = study.points.designs()
    with pytest.raises(InterruptedError):
        study.measure(designs)
    assert next(designs) == (0, 7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (A_MILLION.replace("1000", "101", 1).replace("1000", "9901"), "1,000,001 points, .* Vary fewer"),
        (
            "".join(f'[workloads.w{n}]\nsource = "softmax"\n' for n in range(10))
            + f"{A_MILLION}[goal]\npoints = 100_000",
            "1,100,000 points, .* Lower goal.points",
        ),
    ],
    ids=["whole", "searched"],
)
def test_too_many_points(tmp_path, text, message):
    with pytest.raises(mf.Error, match=message):
        read_sweep(written(tmp_path, HEAD + text))


def test_batches_give_the_rows_that_one_batch_would(tmp_path, monkeypatch):
    def rows():
        text = f'[vary]\n"{LANES}" = {{ from = 1, to = 6 }}\n"{PORT}" = {{ from = 1, to = 5 }}'
        study, _ = study_of(tmp_path, text, lambda point: point.fields[LANES] + len(point.hints))
        study.measure(study.points.designs())
        return study.rows, study.tuned

    whole = rows()
    monkeypatch.setattr("meshfold.explore.study._MACHINES_AT_ONCE", 7)
    assert rows() == whole and len(whole[0]) == 30


def test_varied_tables_keep_their_names_and_must_exist(tmp_path):
    (tmp_path / "tables").mkdir()
    (table := tmp_path / "tables/mine.toml").write_text('node = "5nm"\nwafer_dollars = 1')
    sweep = written(tmp_path, f'tune = false\nconfirm = false\n{HEAD}[vary]\nprocess = ["5nm", "tables/mine.toml"]')
    said = explore(sweep, tmp_path / "out", processes=1)
    usual, mine = rows_of(tmp_path / "out")
    assert mine["process"] == "tables/mine.toml" and float(mine["estimated_dollars"]) < float(
        usual["estimated_dollars"]
    )
    assert str(table) not in said + (tmp_path / "out/index.html").read_text()
    table.unlink()
    with pytest.raises(mf.Error, match=r"sweep\.toml:8: cannot read .*mine\.toml"):
        read_sweep(sweep)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = { from = 4, to = 2 }", "must rise"),
        ("a = { from = 0, to = 2, factor = 2 }", "must rise"),
        ("a = { min = 1, max = 2 }", "from"),
        ("a = { from = 0.5, to = 2 }", "needs a step"),
        ("a = { from = 1, to = 99999999 }", "over 10,000 values"),
        ("a = { from = 1, to = 2, step = 1e-15 }", "over 10,000 values"),
        ("a = { from = 1, to = 2, step = 5e-324 }", "from 1e-15"),
        ("a = { from = 1, to = 100, factor = 1.0000001 }", "over 10,000 values"),
        ("a = { from = 1e-300, to = 1e15, factor = 1e15 }", "from 1e-15"),
        (f"a = {{ from = 1, to = {10**400} }}", "from 1e-15"),
        (f"a = [1]\n[limits]\ndollars = {10**400}", ":8: limits.dollars"),
        ("\n".join(f"a{n} = [1]" for n in range(65)), "65 fields, and the limit is 64"),
        ("a = [1]\n[goal]\npoints = 100_001", "less than or equal to 100000"),
        ('a = { from = "low", to = 2 }', "not a number"),
        ('a = [1]\n[limits]\narea_mm2 = "400 mm2"', "without a unit"),
        ("a = [1]\n[limits]\narea = 400", "area_mm2"),
        ('a = [1]\n[goal]\nminimize = "speed"', "'time', 'energy' or 'edp'"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(mf.Error, match=message):
        parse_sweep(f"{HEAD}[vary]\n{text}", "")


def test_a_difference_that_only_the_quick_search_made_is_none(tmp_path):
    def seconds(point):
        misses = point.fields[HOPS] == 10 and point.fields[LANES] == 64 and not (point.tune and point.hints)
        return (1.9 if point.fields[LANES] == 64 else 1.0) * (1.45 if misses else 1.0) * (1 + point.fields[PORT] / 1e4)

    text = f'[vary]\n"{HOPS}" = [10, 5]\n"{PORT}" = [100, 200]\n"{LANES}" = [64, 128]\n[goal]\nminimize = "edp"'
    study, _ = study_of(tmp_path, text, seconds)
    study.measure(study.points.designs())
    confirm(study)
    assert [(x.field, x.ratio) for x in effects(study, ("w",))] == [(2, pytest.approx(1.9)), (0, 1), (1, 1)]
    members = front(study, ("w",), "time", "area")
    assert [design[1:] for design in members] == [(0, 0), (0, 1)]
    assert "core.<wbr>vector.<wbr>lanes<wbr> (down)" in page.to_page("", study, page.designs_shown(study))


def test_workloads_count_by_their_weights(tmp_path):
    text = f'[workloads.v]\nsource = "softmax"\ninputs.x = "8x16:f32"\nweight = 3\n[vary]\n"{LANES}" = [64, 128]'
    times = {("w", 64): 1, ("w", 128): 16, ("v", 64): 81, ("v", 128): 16}
    study, _ = study_of(tmp_path, text, lambda point: times[point.name, point.fields[LANES]])
    study.measure(study.points.designs())
    assert [study.value(design, ("w", "v")) for design in study.ranked(("w", "v"))] == pytest.approx([16, 27])


def test_mean_power_is_a_limit_too(tmp_path):
    text = f'[vary]\n"{LANES}" = [64, 128]\n[limits]\nwatts = 100'
    study, _ = study_of(tmp_path, text, lambda point: 1 / point.fields[LANES])
    study.measure(study.points.designs())
    assert study.ranked(("w",)) == [(0,)]
    assert study.obstacle((1,)) == "watts is 128, over the limit of 100."


@pytest.mark.slow
def test_the_optimiser_finds_the_best_within_its_limit_and_budget_and_repeats_itself(tmp_path):
    def seconds(fields):
        return math.hypot(900 / fields[LANES], 300 / fields[PORT])

    vary = f'"{LANES}" = {{ from = 128, to = 2048, step = 128 }}\n"{PORT}" = {{ from = 100, to = 1600, step = 100 }}'
    runs = []
    for seed in (0, 0, 1):
        text = f'[vary]\n{vary}\n[limits]\narea_mm2 = "base"\n[goal]\npoints = 40\nseed = {seed}'
        study, planned = study_of(tmp_path, text, lambda point: seconds(point.fields))
        optimise(study)
        runs.append(([point.fields for point in planned], study.value(study.ranked(("w",))[0], ("w",))))
    every = (dict(zip((LANES, PORT), x, strict=True)) for x in itertools.product(*study.sweep.vary.values()))
    limit = silicon_of(load_machine("tpu-v3")).area_mm2
    best = min(seconds(x) for x in every if silicon_of(load_machine("tpu-v3", x)).area_mm2 <= limit)
    assert runs[0] == runs[1] != runs[2]
    for tried, found in runs:
        assert len(set(map(repr, tried))) <= 40 and found == pytest.approx(best)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_language_models_entries_are_planned_once_and_replay_from_their_files(tmp_path, call, monkeypatch):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "vocab_size": 32}
    hf.LlamaConfig(num_hidden_layers=1, **sizes).save_pretrained(tmp_path / "tiny")
    text = 'machine = "tpu-v3"\ntune = false\nconfirm = false\n[vary]\nclock_ghz = [1]\n'
    for entry in ("prefill", "decode"):
        text += f'[workloads.{entry}]\nsource = "hf:tiny"\nentry = "{entry}"\ninputs = {{ prompt = 8, context = 8 }}\n'
    explore(sweep := written(tmp_path, text), tmp_path / "out", processes=1)
    assert len(list(tmp_path.glob("out/points/*"))) == 1
    monkeypatch.chdir(tmp_path / "out")
    with open("results.csv") as file:
        rows = list(csv.DictReader(file))
    words = shlex.split(page.results.command(Study(read_sweep(sweep), None), "decode"))[1:]
    _, out, err = call(*words, "-t", rows[0]["machine_file"], "--plan", rows[0]["plan_file"], "--json")
    assert all(f'"{row["workload"]}_seconds": {row["seconds"]}' in out for row in rows), err
