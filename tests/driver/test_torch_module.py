"""PyTorch's modules, exported programs and .pt2 files as sources."""

import pickle

import numpy as np
import pytest
from support.runs import as_json
from support.stages import TWO_BY_TWO

import meshfold as mf

torch = pytest.importorskip("torch")
nn = torch.nn

CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A few chained sums of up to a hundred f32 terms of size 1."""


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 24), nn.Linear(24, 7)

    def forward(self, ids, *, scale=1.0, mask=None):
        hidden = self.table(ids) * scale + torch.arange(24, device=ids.device)
        return {"logits": self.head(hidden if mask is None else hidden * mask[..., None]), "extra": (None, 3)}


pytestmark = pytest.mark.usefixtures("inference")


def test_it_takes_and_returns_what_its_module_does():
    module, ids, mask = Tagger(), torch.randint(50, (2, 9)), torch.randint(2, (2, 9))
    compiled = mf.compile(module, ids, scale=0.5, mask=mask, **TWO_BY_TWO)
    for each in (compiled, pickle.loads(pickle.dumps(compiled))):
        result, expected = each(ids.flip(1), mask=mask, scale=0.5), module(ids.flip(1), mask=mask, scale=0.5)
        torch.testing.assert_close(result["logits"], expected["logits"], **CLOSE)
        assert result["extra"] == (None, 3)
    with pytest.raises(mf.Error, match=r"scale is 2\.0, but this was compiled for 0\.5"):
        compiled(ids, mask=mask, scale=2.0)
    with pytest.raises(mf.Error, match="1 by position, scale, mask"):
        compiled(ids, ids)


def test_weights_are_those_at_the_time_of_compiling():
    module, x = nn.Linear(8, 8), torch.randn(3, 8)
    compiled, expected = mf.compile(module, x, **TWO_BY_TWO), module(x)
    module.weight.zero_()
    torch.testing.assert_close(compiled(x), expected, **CLOSE)


def test_an_exported_program_and_its_file(tmp_path):
    module, x = nn.Sequential(nn.Linear(20, 12), nn.Softplus()), torch.randn(5, 20)
    torch.export.save(program := torch.export.export(module, (x,)), path := tmp_path / "model.pt2")
    for source, given in ((program, [x]), (path, [x]), (str(path), [])):
        torch.testing.assert_close(mf.compile(source, *given, **TWO_BY_TWO)(x), module(x), **CLOSE)
    with pytest.raises(mf.Error, match="is 6x20:f32, but model was exported for 5x20:f32"):
        mf.compile(path, torch.zeros(6, 20), **TWO_BY_TWO)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(mf.Error, match="is damaged"):
        mf.compile(path, **TWO_BY_TWO)


@pytest.mark.slow
def test_the_command_runs_a_file(tmp_path):
    torch.export.save(torch.export.export(Tagger(), (torch.zeros(2, 9, dtype=torch.long),)), tmp_path / "model.pt2")
    assert as_json("run", tmp_path / "model.pt2", "-t", "wormhole", "--no-tune")["ok"]


def test_the_meta_device_plans_as_real_weights_do_and_no_more(tmp_path):
    ids = mf.Tensor((2, 9), "i64")
    with torch.device("meta"):
        absent = Tagger()
    compiled = mf.compile(absent, ids, **TWO_BY_TWO)
    assert compiled.timing.cycles == mf.compile(Tagger(), ids, **TWO_BY_TWO).timing.cycles
    with pytest.raises(mf.Error, match=r"meta device.*cannot be run"):
        compiled(np.zeros((2, 9), np.int64))
    with pytest.raises(mf.Error, match=r"meta device.*cannot be emitted"):
        compiled.emit("metalium", tmp_path)


def test_torch_compile_plans_on_the_meta_device():
    torch.compiler.reset()
    module, options = nn.Linear(64, 32, device="meta"), TWO_BY_TWO | {"planned": []}
    result = torch.compile(module, backend="meshfold", options=options)(torch.zeros(8, 64, device="meta"))
    assert result.is_meta and result.shape == (8, 32)
    assert options["planned"][0].plan.kernel == "matmul"


def test_what_cannot_be_taken_whole_is_named():
    class Sorted(nn.Module):
        def forward(self, x):
            return x.sort().values

    with pytest.raises(mf.Error, match=r"it uses sort.*torch\.compile"):
        mf.compile(Sorted(), torch.zeros(4, 4), **TWO_BY_TWO)


IMAGE_LAYERS = {
    "strided": (lambda: nn.Conv2d(3, 5, (3, 2), (2, 1), (1, 0)), (2, 3, 7, 6)),
    "dilated": (lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2), (1, 4, 6, 7)),
    "grouped": (lambda: nn.Conv2d(6, 4, 2, groups=2), (1, 6, 5, 5)),
    "depthwise": (lambda: nn.Conv1d(8, 16, 4, padding=3, groups=8), (2, 8, 12)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (1, 4, 3, 4)),
    "transposed-1d": (lambda: nn.ConvTranspose1d(3, 2, 4, 3, dilation=2), (2, 3, 5)),
    "max-pool": (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 3, 6, 7)),
    "average-pool": (lambda: nn.AvgPool1d(3, 2, 1, count_include_pad=False), (1, 5, 9)),
}


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_convolution_and_pooling_give_pytorchs_values_and_emit(name, tmp_path):
    make, shape = IMAGE_LAYERS[name]
    layer, x = make(), torch.randn(shape)
    compiled = mf.compile(layer, x, **TWO_BY_TWO)
    torch.testing.assert_close(compiled(x), layer(x), **CLOSE)
    assert compiled.emit("metalium", tmp_path)


def test_equal_launches_share_their_files(tmp_path):
    layers = [nn.Linear(32, 32) for _ in range(8)]
    files = mf.compile(nn.Sequential(*layers), torch.zeros(32, 32), **TWO_BY_TWO).emit("metalium", tmp_path)
    assert sum(path.name == "compute.cpp" for path in files) <= 3  # From DRAM, between, and to DRAM.


def test_dataflow_ir_takes_a_model(tmp_path):
    module = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64)).half()
    assert mf.compile(module, torch.ones(64, 128).half(), target="spyre", tune=False).emit("dfir", tmp_path)


def test_an_exported_program_keeps_to_its_ranges():
    class Either(nn.Module):
        def forward(self, x, y):
            return x + y if x.shape[0] < 9 else x - y

    rows = torch.export.Dim("rows", min=3, max=8)
    program = torch.export.export(Either(), (torch.ones(4, 2), torch.ones(4, 2)), dynamic_shapes=({0: rows}, {0: rows}))
    x = torch.randn(7, 2)
    torch.testing.assert_close(mf.compile(program, x, x, **TWO_BY_TWO)(x, x), 2 * x)
    with pytest.raises(mf.Error, match="exported for 3 to 8 in place of 12"):
        mf.compile(program, torch.ones(12, 2), torch.ones(12, 2), **TWO_BY_TWO)
    with pytest.raises(mf.Error, match="needs 7 in place of 5"):
        mf.compile(program, x, x[:5], **TWO_BY_TWO)


def test_truths_and_a_returned_weight_emit(tmp_path):
    class Filled(nn.Linear):
        def forward(self, x, mask):
            return x.masked_fill(mask, 3.0), self.weight

    module, x = Filled(5, 6), torch.randn(32, 32)
    compiled = mf.compile(module, x, x > 0, **TWO_BY_TWO)
    torch.testing.assert_close(compiled(x, x > 0), module(x, x > 0))
    assert [plan.kernel for plan in compiled.plan] == ["elementwise", "copy"] and compiled.emit("metalium", tmp_path)


def test_a_small_tensor_in_the_scratchpads_is_clear_of_the_buffers():
    module, x = nn.Conv2d(4, 6, 3, groups=2), torch.randn(2, 4, 9, 13)
    torch.testing.assert_close(mf.compile(module, x, **TWO_BY_TWO)(x), module(x), **CLOSE)
