"""Tables as people and spreadsheets save them, and rows that make no program."""

import math

import pytest

from meshfold.calibration.reading import read_rows
from meshfold.calibration.tables import read_measurements
from meshfold.errors import Error


@pytest.fixture
def saved(tmp_path):
    def saved(text, encoding="utf-8"):
        (path := tmp_path / "t.csv").write_text(text, encoding)
        return path

    return saved


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("bytes,time_us\n4096,1234.5\n", "utf-8"),
        ('bytes,time_us\n"4,096","1,234.5"\n', "utf-8-sig"),
        ('bytes,time_us\n4096.0,"1234,5"\n', "utf-8"),
        ("Bytes ;Time (µs);\r\n;;\r\n4.096;1.234,5;\r\n", "utf-8-sig"),
        ("bytes\ttime us\n4\N{NO-BREAK SPACE}096\t1 234,5\n", "utf-16"),
        ("sep=;\nbytes;time_us\n4'096;1,2345E+03", "utf-8"),
        ('Times, in "bytes, by hand\n\nExported;today\nbytes;time_us\n4096;1234.5', "utf-8"),
    ],
)
def test_a_saved_table_has_the_clean_ones_numbers(saved, text, encoding):
    (row,) = read_rows(saved(text, encoding), ["bytes", "time_us"])
    assert (row.count("bytes"), row.number("time_us")) == (4096, 1234.5)
    assert row.line == len(text.strip().splitlines())


@pytest.mark.parametrize(
    ("text", "value"),
    [("a,b\n1.268,1", 1.268), ("a;b\n1.268;0.5", 1.268), ("a;b\n1.268;0,5", 1268), ("a;b\n1,268;0,5", 1.268)],
)
def test_other_cells_show_the_decimal_mark(saved, text, value):
    assert read_rows(saved(text), "ab")[0].number("a") == value


def test_a_count_is_its_one_whole_reading(saved):
    (row,) = read_rows(saved("a;b;c\n1.024;1,024;1.000"), "ab")
    assert (row.count("a"), row.count("b")) == (1024, 1024)
    with pytest.raises(Error, match="It may mean 1 or 1000"):
        row.count("c")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1.268;1", r"t\.csv:2: a is '1\.268'\. It may mean 1\.268 or 1268\. Write 1\.2680, or 1268"),
        ('a,b\n"1,268",1', "It may mean"),
        ("a;b;c\n1,268;0,5;0.5", "It may mean"),
        ("a\n5 us", "without a unit"),
        ("a\n1e308", r"from 1e-06 to 1e\+15"),
        ("b\n1", "it has no a"),
        ("a\n" + "1\n" * 20_001, "over 20,000 rows"),
        (",".join(f"c{n}" for n in range(257)), "257 columns, and the limit is 256"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(saved, text, message):
    with pytest.raises(Error, match=message):
        read_rows(saved(text), "ab")[0].number("a")


@pytest.mark.parametrize(
    "text",
    [
        "pattern,bytes,count\nall_read_bank,1024,4",
        "operator,shape,dtype,memory,out_memory\ncopy,64x64,bf16,dram_rows,dram",
    ],
)
def test_keywords_may_be_in_capitals(saved, text):
    clean, capitals = (read_measurements([saved(each)], "wormhole")[0] for each in (text, text.upper()))
    assert (capitals.label, capitals.predicted_microseconds()) == (clean.label, clean.predicted_microseconds())


@pytest.mark.parametrize(
    ("target", "cells", "reason"),
    [
        ("wormhole", "Total,64,1,0", "no replay of the pattern 'Total'"),
        ("wormhole", "one_read_bank,64,1e12,0", "The limit is 16,384 transfers"),
        ("wormhole", "one_read_bank,1e12,1,0", "134,217,728 bytes in all"),
        ("wormhole", "multicast_row,64,1,9", "needs a core at (8, 0)"),
        ("wormhole", "multicast_square,64,1,64", "needs a core at (0, 8)"),
        ("tpu-v3", "multicast_row,64,1,1", "which tpu-v3 does not have"),
        ("ipu", "one_read_bank,64,1,0", "the levels chip and core"),
    ],
)
def test_transfers_that_make_no_program_have_no_time(saved, target, cells, reason):
    (each,) = read_measurements([saved(f"pattern,bytes,count,receivers\n{cells}")], target)
    assert reason in str(each.replay) and math.isnan(each.predicted_microseconds())


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("softmax,,", "shape is ''"),
        ("exp,64x64,32", "shard is '32'"),
        ("add,64x64,", "it has no other_shape"),
        ("exp,99999x99999,", "product is at most 4,294,967,296"),
    ],
)
def test_an_operator_with_bad_cells_is_refused(saved, cells, message):
    (each,) = read_measurements([saved(f"dtype,operator,shape,shard\nbf16,{cells}")], "wormhole")
    with pytest.raises(Error, match=message):
        each.predicted_microseconds()


def test_a_huge_block_has_no_time(saved):
    (each,) = read_measurements([saved("program,m,k,n,config\n2d_mcast,64,64,64,per_core=999999999x1")], "wormhole")
    assert "the limit is 65,536" in str(each.replay)


def test_a_machines_name_tells_its_chip_in_any_case(saved, tmp_path):
    (machine := tmp_path / "My Blackhole.toml").write_text('base = "blackhole"')
    (each,) = read_measurements([saved("chip,pattern,bytes,count\nwormhole,one_read_bank,64,1")], str(machine))
    assert "measured on wormhole" in str(each.replay)
