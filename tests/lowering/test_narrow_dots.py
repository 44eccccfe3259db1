import pytest

from meshfold.dtypes import bf16, f32, i8, i32, u8
from meshfold.lowering.narrow_dots import narrow_dot
from meshfold.machine.load import load_machine


@pytest.mark.parametrize(
    ("features", "lanes", "operands", "sums", "expected"),
    [
        ("+avx2,+avx512bf16", 16, {bf16}, f32, ("x86.avx512bf16.dpbf16ps.512", 2)),
        ("+avx2,+avx512bf16", 16, {bf16, f32}, f32, None),  # It would round the f32.
        ("+avx2,+avx512bf16", 8, {bf16}, f32, None),
        ("+avx2,-avx512bf16", 16, {bf16}, f32, None),
        ("+avx2", 8, {i8, u8}, i32, ("x86.avx2.pmadd.wd", 2)),
        ("+avx2", 8, {i8}, f32, None),
        ("+dotprod", 4, {i8}, i32, ("aarch64.neon.sdot.v4i32.v16i8", 4)),
        ("+dotprod", 4, {i8, u8}, i32, None),  # It would take 200 for -56.
    ],
)
def test_an_instruction_is_used_only_where_it_is_at_hand_and_exact(features, lanes, operands, sums, expected):
    machine = load_machine("cpu", {"core.processor.features": features, "core.vector.lanes": lanes})
    found = narrow_dot(machine, operands, sums)
    assert (found and (found.intrinsic, found.terms)) == expected
