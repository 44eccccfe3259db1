import itertools
import json
from collections import defaultdict

import pytest
from support.cases import case, verdict

import meshfold as mf
from meshfold.report.chip import draw
from meshfold.simulator.timing.run import record_timing

A = mf.Tensor((256, 256), "bf16")
PINS = {"fold": "m:2 n:4", "moves.a.share": "multicast", "moves.a.fetcher": "first", "along": "x", "width": 4}


@pytest.fixture(scope="module")
def compiled():
    return mf.compile("matmul", A, A, target="wormhole", pin=PINS, tune=False, no_cache=True)


def test_the_trace_keeps_to_the_trace_event_format(compiled, tmp_path):
    """Complete events need a name, ph, ts, dur, pid and tid, in microseconds, and must not overlap on a thread."""
    compiled.trace(tmp_path / "trace.json")
    events, threads = json.loads((tmp_path / "trace.json").read_text())["traceEvents"], defaultdict(list)
    named = {(event["pid"], event["tid"]): event["args"]["name"] for event in events if event["name"] == "thread_name"}
    for event in events:
        assert (type(event["name"]), type(event["pid"]), type(event["tid"])) == (str, int, int)
        if event["ph"] != "M":
            assert (event["ph"], event["dur"] > 0) == ("X", True)
            threads[event["pid"], event["tid"]].append(event)
    for slices in threads.values():
        assert all(round((a["ts"] + a["dur"]) * 1000) <= round(b["ts"] * 1000) for a, b in itertools.pairwise(slices))
    assert sorted(named.values()) == sorted(["compute", "reader", "writer"] * 8)
    end = max(event["ts"] + event["dur"] for thread in named for event in threads[thread])
    assert end == pytest.approx(compiled.timing.seconds * 1e6, abs=2e-3)
    products = sum(event["dur"] for event in events if event["name"] == "matrix unit")
    assert products >= compiled.timing.utilization * compiled.timing.seconds * 1e6 * 64


def test_the_chip_is_drawn_as_it_is(compiled):
    (launch,) = compiled._launches
    drawing = draw(launch, record_timing(launch.program, launch.problem.machine, {}, 1), "core")
    assert (drawing.width, drawing.height, len(drawing.cells), len(drawing.banks)) == (10, 12, 64, 12)
    assert {(cell.x, cell.y) for cell in drawing.cells if cell.shade >= 0} == set(
        itertools.product((1, 2, 3, 4), (1, 2))
    )
    assert drawing.sharings[0].fetchers == [(1, 1), (1, 2)]


def test_the_page_has_its_parts(compiled, tmp_path):
    compiled.report(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert all(part in page for part in ("load on noc1", "Roofline", "ttnn baseline", "core (0, 0)", "who reads a"))
    assert "http" not in page.replace("http-equiv", "")


SMALLER = {"ipu": {"chip.array.shape": [6, 32]}, "cerebras": {"wafer.array.shape": [6, 5]}}


@pytest.mark.parametrize("target", ["wormhole-n300", "wormhole-galaxy", "ipu", "tpu-v3", "xdna2", "cerebras"])
@pytest.mark.slow
def test_presets_from_data_sheets_give_right_values(target):
    heads = dict.fromkeys("qkv", (1, 2, 50, 32))
    for name, example in (
        ("matmul", case("matmul", a=(100, 70), b=(70, 90))),
        ("attention", case("attention", **heads)),
    ):
        compiled = mf.compile(name, **example.arguments, target=target, set=SMALLER.get(target), tune=False)
        (launch,) = compiled._launches
        assert verdict(example, launch.program, launch.problem.machine).ok
        assert "not calibrated" in str(compiled)


def test_narrower_links_between_chips_cost_time():
    a = mf.Tensor((1024, 1024), "bf16")
    wide = mf.compile("matmul", a, a, target="wormhole-n300", tune=False)
    narrow = mf.compile(
        "matmul", a, a, target="wormhole-n300", plan=wide.plan, set={"system.networks.*.bytes_per_cycle": 1}
    )
    assert narrow.timing.cycles > 2 * wide.timing.cycles
    assert "at system's ethernet" in str(narrow)
