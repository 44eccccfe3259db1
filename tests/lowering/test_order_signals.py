from support.stages import TWO_BY_TWO, matmul_around


def signals(program):
    return {name for name in program.buffers if ".to." in name}


def test_engines_signal_both_ways_only_where_signals_have_no_names():
    assert not signals(matmul_around("order-signals")[1])
    ordered = TWO_BY_TWO["set"] | {"signals": "ordered"}
    before, program = matmul_around("order-signals", {"moves.a.mover": "reader"}, set=ordered)
    assert not signals(before)
    assert {"core.reader.to.core.compute", "core.compute.to.core.reader"} <= signals(program)
