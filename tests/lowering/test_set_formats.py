import pytest
from support.stages import TWO_BY_TWO, after, all_of, bf16, elementwise, loops_around, matmul_around

import meshfold as mf
from meshfold.ir import flow


def parts(ops):
    return [op.setting.data.part for op in ops]


def test_only_accumulation_is_set_within_a_products_loop():
    _, program = matmul_around("set-formats")
    within = [op for op in all_of(program, flow.ConfigureOp) if "k.core" in loops_around(op)]
    assert parts(within) == ["accumulate"]


def test_a_group_of_one_step_is_set_up_once_and_one_of_several_in_each_round():
    for function, in_rounds in ((lambda x, y: x + y, []), (lambda x, y: mf.exp(x), ["unit", "unit"])):
        (group,) = all_of(after("set-formats", elementwise(function), bf16(64, 64), bf16(64, 64)), flow.ComputeOp)
        assert parts(all_of(group, flow.ConfigureOp)) == in_rounds


@pytest.mark.parametrize(("dtype", "changes"), [("bf16", 0), ("f32", 2)])
def test_a_source_changes_its_format_only_between_unlike_types(dtype, changes):
    program = after("set-formats", elementwise(mf.maximum), bf16(32, 32), mf.Tensor((32, 32), dtype))
    assert parts(all_of(program, flow.ConfigureOp)).count("first") == changes


@pytest.mark.parametrize("key", ["fence_cycles", "setting_cycles", "format_cycles"])
def test_fences_and_settings_take_the_time_that_the_machine_gives_them(key):
    kernel, x = elementwise(lambda x, y: mf.exp(x) * mf.exp(y)), bf16(32, 32)
    free = mf.compile(kernel, x, x, **TWO_BY_TWO)
    changes = TWO_BY_TWO["set"] | {f"core.datapath.{key}": 100_000}
    costly = mf.compile(kernel, x, x, target="wormhole", set=changes, plan=free.plan)
    program = free._launches[0].program
    settings = parts(all_of(program, flow.ConfigureOp))
    counts = {
        "fence_cycles": len(all_of(program, flow.FenceOp)),
        "setting_cycles": settings.count("unit"),
        "format_cycles": sum(part not in ("unit", "packer") for part in settings),  # A packer has its own thread.
    }
    assert counts[key] and round((costly.timing.cycles - free.timing.cycles) / 100_000) == counts[key]
