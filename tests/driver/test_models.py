"""Small models that the tests build, against PyTorch and ONNX's reference evaluator."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from support.runs import as_json

import meshfold as mf

onnx, torch = pytest.importorskip("onnx"), pytest.importorskip("torch")

CPU = {"target": "cpu", "tune": False}
SMALL = {"target": "wormhole", "set": {"chip.array.shape": [2, 2]}, "tune": False}
CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A dozen chained sums of up to a hundred f32 terms of size 1, each addition off by 2**-24."""


pytestmark = pytest.mark.usefixtures("inference")


def compiled(module, **options):
    from meshfold.driver.torch_backend import backend

    torch._dynamo.reset()
    return torch.compile(module, backend=backend, options=options | {"planned": (planned := [])}), planned


def kernels(model):
    return [launch.plan.kernel for launch in model._launches]


def exported(module, inputs, path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, inputs, path, dynamo=False, **{"opset_version": 20} | options)
    return path


def test_the_entry_point_is_registered():
    assert "meshfold" in torch._dynamo.list_backends()


@pytest.mark.parametrize("steering", [CPU, SMALL], ids=["cpu", "wormhole"])
@pytest.mark.slow
def test_a_transformer_fuses_and_plans_like_layers_once(steering):
    from support.modules import Block

    module, x = torch.nn.Sequential(Block(), Block()).eval(), torch.randn(2, 19, 48)
    run, planned = compiled(module, **steering)
    torch.testing.assert_close(run(x), module(x), **CLOSE)
    (model,) = planned
    assert kernels(model) == ["rows", "matmul", "attention", "matmul", "rows", "matmul", "matmul"] * 2
    assert len({id(launch.program) for launch in model._launches}) <= 10
    if steering is SMALL:
        assert sum(at.memory == "l1" for plan in model.plan for at in plan.tensors.values()) > 14


@pytest.mark.parametrize("steering", [CPU, SMALL], ids=["cpu", "wormhole"])
@pytest.mark.slow
def test_a_convolution_takes_its_batch_norm_and_what_follows(steering, tmp_path):
    from support.modules import Convolutions

    module, x = Convolutions().eval(), torch.randn(2, 3, 11, 13)
    run, planned = compiled(module, **steering)
    torch.testing.assert_close(run(x), module(x), **CLOSE)
    parts = "+".join(kernels(planned[0])).split("+")
    assert parts[parts.index("matmul") :][:2] == ["matmul", "reduce"]


@pytest.mark.slow
def test_onnx_with_a_symbolic_batch_and_external_weights(tmp_path):
    from support.modules import Block

    module, x = Block().eval(), torch.randn(3, 7, 48)
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 14}
    path = exported(module, (x[:2],), tmp_path / "a model.onnx", **names)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = mf.compile(path, x.numpy(), **CPU)
    np.testing.assert_allclose(model(x.numpy()), module(x).numpy(), **CLOSE)
    assert kernels(model).count("attention") == 1
    with pytest.raises(mf.Error, match=r"x is batchx7x48:f32\. Give its shape"):
        mf.compile(path, **CPU)
    with pytest.raises(mf.Error, match="x is 2x7x48:f32, but this was compiled for 3x7x48:f32"):
        model(x[:2])
    result = as_json("run", path, "-t", "cpu", "--no-tune", "-i", "batch=5")
    assert result["ok"]
    assert len(result["kernels"]) == len(kernels(model))


def written(tmp_path, text):
    onnx.save(
        model := onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 23, "own" : 1]>\n' + text),
        tmp_path / "m.onnx",
    )
    return tmp_path / "m.onnx", model


def test_a_convolution_whose_weight_is_computed(tmp_path):
    from onnx.reference import ReferenceEvaluator

    path, model = written(
        tmp_path, "g (float[1,2,6,6] x, float[3,2,3,3] v) => (float[] y) { w = Tanh(v)  y = Conv(x, w) }"
    )
    x, v = torch.randn(1, 2, 6, 6).numpy(), torch.randn(3, 2, 3, 3).numpy()
    expected = ReferenceEvaluator(model).run(None, {"x": x, "v": v})[0]
    np.testing.assert_allclose(mf.compile(path, x, v, **CPU)(x, v), expected, **CLOSE)


def agrees_with_the_reference(tmp_path, text, steering=CPU):
    """On inputs of size 1 / 4, which keeps chained products near 1. Returns the kernels."""
    from onnx.reference import ReferenceEvaluator

    path, model = written(tmp_path, text)
    shapes = {each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in model.graph.input}
    inputs = {name: torch.randn(shape).numpy() / 4 for name, shape in shapes.items()}
    planned = mf.compile(path, **inputs, **steering)
    np.testing.assert_allclose(planned(**inputs), ReferenceEvaluator(model).run(None, inputs)[0], **CLOSE)
    return kernels(planned)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = LayerNormalization(x, w)", ["rows"]),
        ("y = Attention <is_causal = 1> (x, x, x)", ["attention"]),
        ("p = Softmax(x)  bad = IsNaN(p)  safe = Where(bad, zero, p)  y = MatMul(safe, x)", ["attention"]),
    ],
)
def test_fusion_at_rank_four(tmp_path, nodes, expected):
    text = f"g (float[2,3,5,5] x, float[5] w) => (float[] y) <float zero = {{0}}> {{ {nodes} }}"
    assert agrees_with_the_reference(tmp_path, text) == expected


def test_a_tensor_that_the_model_does_not_take_is_named(tmp_path):
    path, _ = written(tmp_path, "g (float[4] x) => (float[] y) { y = Neg(x) }")
    x = np.arange(4, dtype=np.float32)
    with pytest.warns(UserWarning, match="takes x, and ignores mask"):
        np.testing.assert_array_equal(mf.compile(path, x, **CPU)(x=x, mask=x), -x)


def test_a_weight_too_wide_for_the_device_is_an_obstacle_of_the_plan(tmp_path):
    text = f"g (int64[2] x) => (int64[] y) <int64[2] w = {{1, {2**40}}}> {{ y = Add(x, w) }}"
    found = as_json("plan", written(tmp_path, text)[0], "-t", "wormhole", "--no-tune")
    assert not found["emittable"] and "more than 32 bits" in found["obstacles"][0]


def test_a_function_that_the_model_defines(tmp_path):
    text = """g (float[3,4] x) => (float[] y) { y = own.Leaky <slope = 0.5> (x) }
    <domain: "own", opset_import: ["" : 23]> Leaky <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"""
    x = torch.randn(3, 4).numpy()
    np.testing.assert_array_equal(mf.compile(written(tmp_path, text)[0], x, **CPU)(x), np.where(x < 0, x / 2, x))


def test_an_attention_whose_batch_is_the_rows_of_a_product_reads_it_in_place(tmp_path):
    text = """g (float[32,8] x, float[8,128] w, float[32,2,32,5] k, float[32,2,5,32] v) => (float[] y)
    <int64[4] heads = {32, 2, 2, 32}> {
        a = MatMul(x, w)  q = Reshape(a, heads)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)
    }"""
    assert agrees_with_the_reference(tmp_path, text, SMALL) == ["matmul", "attention"]


def test_the_docs_list_the_operators():
    from meshfold.frontends.graph.importers.onnx_operators import EXPANDED, OPERATORS

    listed = (Path(__file__).parents[2] / "docs/models.md").read_text().split("are supported:")[1].split(".")[0]
    assert listed.replace(",", "").split() == sorted([*OPERATORS, *EXPANDED])


def test_all_unsupported_nodes_are_listed_at_once(tmp_path):
    text = "g (float[4,4] x) => (float[] y) { [first] a = Det(x)  b = Relu(a)  [second] y = Hardmax(b) }"
    with pytest.raises(mf.Error, match=r"(?s)Det: first.*Hardmax: second"):
        mf.compile(written(tmp_path, text)[0], **CPU)


def test_a_file_that_is_no_model(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(b"\xff" * 40)
    with pytest.raises(mf.Error, match="not a sound ONNX model"):
        mf.compile(path, **CPU)


def test_pytorch_runs_what_meshfold_lacks_with_one_warning():
    def function(x, y):
        y.add_(1)
        return torch.sort(x * 2 + y).values.atan() @ y.T, x.T * 3

    run, planned = compiled(function, **CPU)
    x, y = torch.randn(5, 9), torch.randn(5, 9)
    with pytest.warns(UserWarning, match="sort, atan") as caught:
        results = run(x, ours := y.clone())
    torch.testing.assert_close((*results, ours), (*function(x, y), y), **CLOSE)
    assert (len(caught), len(planned)) == (1, 2)


def changing_a_view(x):
    view = x.add_(1)[0]
    torch._dynamo.graph_break()
    view.mul_(2)
    return x + 1


def long_chain(x):
    for _ in range(170):
        x = x.neg().abs()
    return x


@pytest.mark.filterwarnings("ignore:meshfold leaves to PyTorch a graph")
@pytest.mark.parametrize(
    "function",
    [
        changing_a_view,
        long_chain,
        lambda x: ((x / 41).floor(), (x / 41 + 1).long()),
        lambda x: x.sum(1, keepdim=True).repeat(3, 1)[:, (x[0, :1] > 0).long()],
        lambda x: torch.cat([x[n : n + 1] * n for n in range(4)]),
        lambda x: torch.nn.functional.avg_pool2d((x * 0 + 30000).half()[None], 2),
        lambda x: (*x.flip(1).max(1), x.argmin(), x % -7, (x / 2).round(), x.sum().cumsum(0)),
    ],
)
def test_whole_numbers_come_out_exactly(function):
    x = torch.arange(12.0).reshape(4, 3) * 41
    torch.testing.assert_close(compiled(function, **CPU)[0](x.clone()), function(x), rtol=0, atol=0)


@pytest.mark.filterwarnings("error:meshfold leaves")
def test_pytorch_s_own_layers_are_not_left_to_it():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    module, x = torch.nn.Sequential(layer, torch.nn.RMSNorm(8), torch.nn.GroupNorm(2, 4)).eval(), torch.randn(1, 4, 8)
    run, planned = compiled(module, **CPU)
    torch.testing.assert_close(run(x), module(x), **CLOSE)
    assert "attention" in kernels(planned[0])


def test_changed_weights_and_shapes_are_seen_and_gradients_refused():
    module = torch.nn.Linear(8, 6)
    run, _ = compiled(module, **CPU)
    for rows in (3, 5, 7):
        module.weight.mul_(2)
        torch.testing.assert_close(run(x := torch.randn(rows, 8)), module(x), **CLOSE)
    module.weight.data.neg_()
    torch.testing.assert_close(run(x), module(x), **CLOSE)
    with torch.enable_grad(), pytest.raises(mf.Error, match="no gradients"):
        run(x).sum().backward()


@pytest.mark.slow
@pytest.mark.thorough
def test_a_sample_of_onnx_s_own_node_tests(tmp_path):
    import onnx_nodes

    results = {case.name: onnx_nodes.outcome(case, tmp_path, **CPU) for case in onnx_nodes.claimed_cases()[3::20]}
    assert len(results) > 20
    assert not {name: result for name, result in results.items() if result != "passed" and "refused" not in result}
    assert list(results.values()).count("passed") >= len(results) - 2
