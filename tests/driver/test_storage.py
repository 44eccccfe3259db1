"""Storage types: those that the user gives, those that are selected, and those that a model arrives with."""

import copy

import numpy as np
import pytest
from support.stages import TWO_BY_TWO

import meshfold as mf
from meshfold.dtypes import as_dtype
from meshfold.ir.module import Role

torch = pytest.importorskip("torch")
nn = torch.nn

CPU = {"target": "cpu", "tune": False}
TARGETS = pytest.mark.parametrize("steering", [CPU, TWO_BY_TWO], ids=["cpu", "wormhole"])
CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""Two chained sums of up to 128 f32 terms of size 1."""


pytestmark = pytest.mark.usefixtures("inference")


class Feed(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu())


def stored(weight, storage):
    """A layer's weight as the type keeps it. Groups run along the columns of its transpose, and scales down them."""
    if storage in ("int8", "int4"):
        most, groups = (127, weight[:, None]) if storage == "int8" else (7, weight.unflatten(1, (-1, 32)))
        scale = groups.abs().amax(-1, keepdim=True) / most
        return ((groups / scale).round() * scale).flatten(1)
    return torch.from_numpy(as_dtype(storage).round(weight.T.numpy())).T


def types_of(compiled, role):
    return [str(tensor.dtype) for tensor in compiled._planned.module.having(role).values()]


def weight_bytes(compiled):
    return sum(x.dtype.nbytes(x.size) for x in compiled._planned.module.having(Role.WEIGHT).values())


@TARGETS
@pytest.mark.parametrize("storage", ["bf16", "fp8", "bfp8", "bfp4", "int8", "int4"])
@pytest.mark.slow
def test_weights_are_rounded_as_their_type_says(storage, steering):
    module, x = Feed(), torch.randn(5, 64)
    compiled, rounded = mf.compile(module, x, storage={"weights": storage}, **steering), copy.deepcopy(module)
    for weight in rounded.parameters():
        weight.copy_(stored(weight, storage))
    torch.testing.assert_close(compiled(x), rounded(x), **CLOSE)
    bits = 16 if steering is CPU and "int" not in storage else int(storage.lstrip("bfpint"))
    assert weight_bytes(compiled) <= 2 * 64 * 128 * (bits + 2) / 8  # With exponents or scales.


@TARGETS
@pytest.mark.parametrize("storage", ["fp8", "bfp8", "bfp4"])
@pytest.mark.slow
def test_activations_are_rounded_alike_on_the_processor_and_the_simulator(storage, steering):
    module, x = Feed(), torch.randint(-8, 8, (5, 64)) / 4
    module.up.weight.copy_(torch.randint(-2, 3, (128, 64)) * (torch.rand(128, 64) < 0.1))  # Sums are exact in bf16.
    hidden = torch.from_numpy(as_dtype(storage).round(module.up(x).relu().numpy()))
    apart = {"launches.0.merges": ""}  # What a merged launch passes on is not stored.
    compiled = mf.compile(module, x, storage={"activations": storage}, pin=apart, **steering)
    torch.testing.assert_close(compiled(x), module.down(hidden), **CLOSE)


def test_the_last_match_wins_and_fidelity_differs_by_launch():
    storage = {"weights": "bfp8", "*.weight": "bf16", "up*": "bfp4", "activations": "bfp8"}
    compiled = mf.compile(Feed(), torch.zeros(5, 64), storage=storage, fidelity={"up*": "LoFi"}, **TWO_BY_TWO)
    assert (types_of(compiled, Role.WEIGHT), types_of(compiled, Role.TEMPORARY)) == (["bfp4", "bf16"], ["bfp8"])
    assert [launch.problem.options.fidelity for launch in compiled._launches] == ["LoFi", "HiFi2"]
    assert compiled._obstacles == []


@pytest.mark.parametrize(
    ("steering", "complaint"),
    [
        ({"storage": "bfp6"}, "unknown storage type 'bfp6'"),
        ({"storage": {"*gate*": "bfp4"}}, r"'\*gate\*' matches nothing. Names are such as up.weight"),
        ({"storage": {"state": "int8"}}, "state cannot have it"),
        ({"storage": "auto"}, "auto and a positive max_error go together"),
        ({"fidelity": {"*gate*": "LoFi"}}, "matches nothing"),
    ],
)
def test_refusals(steering, complaint):
    with pytest.raises(mf.Error, match=complaint):
        mf.compile(Feed(), torch.zeros(5, 64), **steering, **TWO_BY_TWO)


def test_a_source_keeps_its_own_parameter_named_storage():
    module, x = nn.Module(), torch.ones(4)
    module.forward = lambda x, storage: x * storage
    assert mf.compile(module, x, storage=3, **CPU)(x, storage=3).tolist() == [3] * 4


@pytest.mark.slow
@pytest.mark.thorough
def test_auto_spends_its_budget_and_keeps_within_it():
    module, x, times = Feed(512), torch.randn(8, 512), []
    for budget in (1e-4, 0.02, 0.3):
        compiled = mf.compile(module, x, storage="auto", max_error=budget, **TWO_BY_TWO)
        assert (compiled(x) - module(x)).norm() <= budget * module(x).norm()
        times.append(compiled.timing.cycles)
    assert times[0] > times[1] > times[2]
    assert "up.weight" in str(compiled) and "saves" in str(compiled)


class Packed(nn.Module):
    def __init__(self, bits):
        super().__init__()
        self.bits, codes = bits, torch.randint(16, (64, 128), dtype=torch.int32)
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1) if bits == 4 else (codes * 9 - 70).char()
        self.register_buffer("codes", packed)
        self.register_buffer("scales", torch.rand(4, 64, 2) / 16 if bits == 4 else torch.rand(64) / 100)

    def forward(self, x):
        if self.bits == 4:
            return torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.codes, 32, self.scales)
        return torch.ops.aten._weight_int8pack_mm(x, self.codes, self.scales)


@TARGETS
@pytest.mark.parametrize("bits", [4, 8])
def test_pytorchs_packed_weights_stay_narrow(bits, steering):
    module, x = Packed(bits), torch.randn(3, 128)
    compiled = mf.compile(module, x, **steering)
    torch.testing.assert_close(compiled(x), module(x), **CLOSE)
    assert weight_bytes(compiled) <= 64 * 128 * 8.5 / 8 + module.scales.nbytes


@TARGETS
@pytest.mark.parametrize("form", ["QDQ", "MatMulNBits"])
def test_onnx_weights_stay_narrow(form, steering, tmp_path):
    onnx = pytest.importorskip("onnx")
    helper, random = onnx.helper, np.random.default_rng(0)
    codes, scales = random.integers(-7, 8, (64, 96), np.int8), random.random((2, 96), np.float32)
    if form == "QDQ":
        weights = {"codes": codes, "scales": scales}
        nodes = [
            helper.make_node("DequantizeLinear", ["codes", "scales"], ["w"], axis=0, block_size=32),
            helper.make_node("MatMul", ["x", "w"], ["y"]),
        ]
    else:
        nibbles = (codes.T + 8).astype(np.uint8).reshape(96, 2, 16, 2)
        weights = {"codes": nibbles[..., 0] | nibbles[..., 1] << 4, "scales": scales.T.ravel()}
        sizes = {"K": 64, "N": 96, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
        nodes = [helper.make_node("MatMulNBits", ["x", *weights], ["y"], **sizes)]
    given, result = (helper.make_tensor_value_info(name, 1, [3, width]) for name, width in (("x", 64), ("y", 96)))
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [given], [result], constants)), tmp_path / "m.onnx")
    compiled, x = mf.compile(tmp_path / "m.onnx", **steering), random.standard_normal((3, 64), np.float32)
    np.testing.assert_allclose(compiled(x), x.astype(float) @ (codes * scales.repeat(32, 0)), **CLOSE)
    assert weight_bytes(compiled) <= codes.size * 5 / 8 + scales.nbytes


def test_integers_for_what_is_no_weight_of_a_product_are_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(mf.Error, match="int4 is for the weights of products, and 'bias' names none"):
        mf.compile(torch.nn.Linear(32, 32), torch.ones(2, 32), target="cpu", tune=False, storage={"bias": "int4"})
