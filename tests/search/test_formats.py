import pytest
from support.stages import TWO_BY_TWO, bf16

import meshfold as mf


def test_a_models_table_lies_in_rows_and_its_weights_in_tiles():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Embedding(100, 256), torch.nn.Linear(256, 64, bias=False)).bfloat16()
    planned = mf.compile(module, torch.zeros(64, dtype=torch.long), **TWO_BY_TWO)._planned
    weights = {name: tensor for name, tensor in planned.module.tensors.items() if name.startswith("weight")}
    formats = {tensor.size: planned.memory.storage[name].format for name, tensor in weights.items()}
    assert formats == {100 * 256: "rows", 256 * 64: "tiles"}


def test_an_argument_lies_in_tiles_unless_the_user_says_and_rows_are_quicker_to_look_up():
    tensors = mf.Tensor((64,), "i32"), bf16(100, 512)
    plain, in_rows = (mf.compile("embedding", *tensors, layout=x, **TWO_BY_TWO) for x in (None, {"table": "rows"}))
    assert (plain.plan.tensors["table"].format, in_rows.plan.tensors["table"].format) == ("tiles", "rows")
    assert in_rows.timing.cycles < plain.timing.cycles


def test_a_block_float_has_no_rows():
    with pytest.raises(mf.Error, match="x is bfp8, which exists only in tiles"):
        mf.compile("softmax", mf.Tensor((32, 32), "bfp8"), layout={"x": "rows"}, **TWO_BY_TWO)


def test_a_processor_takes_a_layout_in_capitals_as_other_machines_do():
    x = mf.Tensor((8, 8), "f32")
    plain, in_capitals = (mf.compile("softmax", x, target="cpu", tune=False, layout=each) for each in (None, "DRAM "))
    assert in_capitals.plan == plain.plan
