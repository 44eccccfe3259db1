import numpy as np
import pytest
from support.machines import TEXTS

from meshfold.errors import Error
from meshfold.machine.load import load_machine, parse_machine
from meshfold.machine.routes import link_loads


@pytest.mark.parametrize(
    ("name", "cores", "usable", "gigabytes_a_second"),
    [
        ("wormhole", 64, 1_387_104, 288),
        ("blackhole", 130, 1_454_912, 512),
        ("blackhole-120", 110, 1_454_912, 512),
        ("softhier", 1024, 393_216, 4096),
    ],
)
def test_presets_have_the_published_totals(name, cores, usable, gigabytes_a_second):
    machine = load_machine(name)
    assert (machine.instances("core"), machine.memory("core").usable) == (cores, usable)
    assert round(machine.peak_bandwidth * machine.header.clock_ghz) == gigabytes_a_second


def test_a_disabled_row_is_skipped():
    machine = load_machine("wormhole", {"chip.array.disabled_rows": [3]})
    assert machine.array("core").positions[1] == [1, 2, 4, 5, 7, 8, 9, 10]


@pytest.mark.parametrize(("network", "hops"), [(0, 3 + 2), (1, 7 + 10)])
def test_one_way_links_wrap_round(network, hops):
    source, sink = np.zeros((2, 10, 12))
    source[1, 1] = sink[4, 3] = 1
    assert link_loads(load_machine("wormhole").network("core", network), source, sink).sum() == hops


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lanes =", "lanse =", r"m\.toml:\d+: unknown key of core\.vector 'lanse'\. Did you mean 'lanes'"),
        ("[core.matrix]", "[core.matrx]", r"m\.toml:\d+: .*Did you mean 'matrix'"),
        ("[core.vector]", "[cores.vector]", "unknown level 'cores'"),
        ('"256 KiB"', '"lots"', r"m\.toml:\d+: core\.memory\.size is 'lots': expected a size"),
        ("[core.movers.load]\n[core.movers.store]", "", "nothing can bring data from chip to l1"),
        ("clock_ghz = 1", "format = 2", "format 2 is not one"),
        ("clock_ghz = 1", "clock_ghz = ", "not valid TOML.*line 1"),
        ("clock_ghz = 1", "clock_ghz =\N{NO-BREAK SPACE}1", r"The line is 'clock_ghz =\\xa01'"),
    ],
)
def test_bad_files_are_refused_with_the_place(old, new, message):
    with pytest.raises(Error, match=message):
        parse_machine(TEXTS["ring"].replace(old, new), "m.toml")


def test_an_empty_table_adds_a_mover_to_a_base():
    machine = parse_machine('base = "softhier"\n[core.movers.third]\n[core.vector]', "m.toml")
    assert (list(machine.core.movers), machine.vector.lanes) == (["reader", "writer", "third"], 64)


def test_a_table_that_is_set_stays_as_it_was_given():
    memory = {"name": "dram", "size": "1 GiB", "bytes_per_cycle": 8, "banks": "west"}
    for rows in (2, 3):
        assert load_machine("softhier", {"chip.memory": memory, "chip.array.shape": [2, rows]}).banks("chip") == rows


def test_a_quoted_key_has_its_line():
    with pytest.raises(Error, match=r"m\.toml:3: core\.vector\.lanes is 0"):
        parse_machine('base = "softhier"\n["core"]\nvector . "lanes" = 0', "m.toml")


def test_the_two_blackholes_differ_only_in_their_array():
    changes = {"chip.array.shape": "11x10", "chip.array.disabled_columns": [15, 16], "name": "", "description": ""}
    assert load_machine("blackhole", changes).fingerprint() == load_machine("blackhole-120", changes).fingerprint()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"core.movers": {f"m{n}": {} for n in range(65)}}, "movers has too many entries. Give at most 64"),
        ({"chip.networks": {f"n{n}": {"bytes_per_cycle": 1} for n in range(65)}}, "at most 64"),
        ({"core.kinds": {f"k{n}": {"columns": 0} for n in range(17)}}, "kinds has too many entries. Give at most 16"),
        ({"chip.memory.banks": "each " * 129}, "132,096 banks; the limit is 131,072"),
        ({"chip.array.disabled_rows": [0] * 2049}, "at most 2,048"),
        ({"process.fill": 1e-320}, "process.fill is 1e-320"),
        ({"core.matrix.shape": [2**30] * 3, "core.kinds.k": {"rows": 1, "matrix": False}}, "kinds.k.matrix.cycles"),
    ],
)
def test_limits(changes, message):
    with pytest.raises(Error, match=message):
        load_machine("softhier", changes)
