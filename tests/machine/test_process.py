import pytest

from meshfold.errors import Error
from meshfold.machine.load import changed_text, load_machine
from meshfold.support.documents import flatten


def test_an_energy_that_the_parts_overrule_is_refused_with_a_remedy():
    with pytest.raises(Error, match=r"states chip\.memory\.picojoules_per_byte\. Set that"):
        load_machine("wormhole", {"process.dram_picojoules_per_byte": 1})
    assert load_machine("wormhole", {"chip.memory.picojoules_per_byte": 1}).memory("chip").picojoules_per_byte == 1
    assert load_machine("ipu", {"process.picojoules_per_product": 7}).matrix.picojoules_per_product == 7


def test_a_written_machine_keeps_the_name_and_the_figures_of_its_own_table(tmp_path):
    (table := tmp_path / "mine.toml").write_text('node = "5nm"\nwafer_dollars = 1000\n')
    (written := tmp_path / "machine.toml").write_text(changed_text("wormhole", {"process.node": str(table)}))
    table.unlink()
    process = load_machine(written).process
    assert (process.node, process.wafer_dollars, process.sram_cell_um2) == ("mine.toml", 1000, 0.021)


@pytest.mark.parametrize(
    ("figure", "parts"),
    [
        ("dram_picojoules_per_byte", ["npu.memory"]),
        ("sram_picojoules_per_byte", ["column.memory", "tile.memory"]),
        ("hop_picojoules_per_byte", ["npu.networks.streams", "column.networks.streams"]),
    ],
)
def test_a_figure_reaches_just_the_parts_that_can_overrule_it(figure, parts):
    keys, change = [f"{part}.picojoules_per_byte" for part in parts], {f"process.{figure}": 777}
    tables = {name: level.model_dump() for name, level in load_machine("xdna2", change).levels.items()}
    assert [key for key, value in flatten(tables) if value == 777] == keys
    load_machine("xdna2", change | dict.fromkeys(keys[1:], 1))
    with pytest.raises(Error, match=" and ".join(keys)):
        load_machine("xdna2", change | dict.fromkeys(keys, 1))


def test_a_node_that_the_files_own_figures_overrule_is_refused(tmp_path):
    (written := tmp_path / "machine.toml").write_text(changed_text("wormhole", {}))
    with pytest.raises(Error, match="states every figure of its process"):
        load_machine(written, {"process": "5nm"})


def test_bases_and_tables_cannot_chain(tmp_path):
    (path := tmp_path / "a.toml").write_text('base = "a.toml"')
    with pytest.raises(Error, match=r"a\.toml:1: unknown preset 'a\.toml'"):
        load_machine(path)
    path.write_text('node = "a.toml"')
    with pytest.raises(Error, match=r"a\.toml:1: unknown node 'a\.toml'"):
        load_machine("wormhole", {"process": str(path)})
