import numpy as np
from support.stages import bf16, elementwise, nest_of

from meshfold.lowering.holding import limited_parts, power_of_two_above
from meshfold.lowering.pipeline import symbolic_program

ON_A_GPU = {"target": "h100", "set": {"chip.array.shape": "2x2"}}


def needs(nest, slots):
    parts = limited_parts(nest, symbolic_program(nest.problem, (), ()), slots)
    return {part.key: part.need for part in parts}


def test_sizes_are_padded_to_powers_of_two():
    assert power_of_two_above(np.array([1, 2, 3, 64, 65])).tolist() == [1, 2, 4, 64, 128]


def test_a_products_operands_take_only_shared_memory():
    pin = {"fold": "m:2 n:2", "blocks.m": 64, "blocks.n": 128, "blocks.k": 64}
    nest = nest_of("matmul", bf16(256, 256), bf16(256, 256), pin=pin, **ON_A_GPU)
    loaded = 3 * 64 * 64 * 2 + 2 * 64 * 128 * 2
    sums_and_result = 64 * 128 * (4 + 2)
    assert needs(nest, {"a": 3, "b": 2}) == {"max_loaded_bytes": loaded, "max_working_bytes": sums_and_result}


def test_a_load_that_is_computed_on_takes_registers_too():
    pin = {"fold": "m:2 n:2", "blocks.m": 64, "blocks.n": 64}
    nest = nest_of(elementwise(lambda x, y: x + y), bf16(256, 256), bf16(256, 256), pin=pin, **ON_A_GPU)
    block = 64 * 64 * 2
    assert needs(nest, {"x": 2, "y": 2}) == {"max_loaded_bytes": 4 * block, "max_working_bytes": 3 * block}


def test_a_scratchpad_has_no_parts():
    assert needs(nest_of("matmul", bf16(64, 64), bf16(64, 64)), {"a": 2, "b": 2}) == {}
