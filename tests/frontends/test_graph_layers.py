"""Layers that the graph makes of several launches, against PyTorch."""

import numpy as np
import pytest
from support.stages import TWO_BY_TWO

import meshfold as mf
from meshfold.frontends.graph import sampling
from meshfold.frontends.graph.folding import value_of
from meshfold.frontends.graph.graph import Graph
from meshfold.search.kernel import with_integers

torch = pytest.importorskip("torch")

CPU = {"target": "cpu", "tune": False}
TARGETS = pytest.mark.parametrize("steering", [CPU, TWO_BY_TWO], ids=["cpu", "wormhole"])
CLOSE = {"rtol": 2**-13, "atol": 2**-13, "equal_nan": True}
"""Sums of up to a thousand f32 terms of size 1."""


def compiled(function, *tensors, **steering):
    module = torch.nn.Module()
    module.forward = function
    return mf.compile(module, *tensors, **steering)


def check(function, *tensors, **steering):
    model = compiled(function, *tensors, **steering)
    torch.testing.assert_close(model(*tensors), function(*tensors), **CLOSE)
    return model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@TARGETS
@pytest.mark.parametrize("length", [7, 1024, 9000])
@pytest.mark.slow
def test_the_first_extreme_of_a_row_counts(length, steering):
    x = torch.randint(-40, 40, (4, length)).float()
    x[1, length // 2], x[2] = torch.nan, -torch.inf
    check(lambda x: (x.argmax(1), x.T.argmin(0)), x, **steering)


@TARGETS
@pytest.mark.parametrize(("length", "count"), [(8, 2), (8, 8), (1100, 5)])
@pytest.mark.slow
def test_top_k(length, count, steering):
    x = torch.stack([torch.randperm(length) for _ in range(3)]).float()
    check(lambda x: (*x.topk(count), *x.T.topk(count, 0, largest=False)), x, **steering)


@TARGETS
def test_a_running_sum(steering):
    check(lambda x: (x.cumsum(1), (x > 0).cumsum(1)), torch.randn(3, 700), **steering)


def test_a_running_sum_takes_linear_time():
    short, long = (compiled(lambda x: x.cumsum(1), mf.Tensor((32, n), "f32"), **TWO_BY_TWO) for n in (2048, 8192))
    assert long.timing.cycles < 5 * short.timing.cycles


@TARGETS
@pytest.mark.parametrize("mode", ["trunc", "floor"])
def test_a_rounding_division(mode, steering):
    a, b = torch.arange(-20, 20), torch.tensor([[3], [-4]])
    check(lambda a, b: [torch.div(x, b, rounding_mode=mode) for x in (a, a * 0.75)], a, b, **steering)


def test_a_long_depthwise_convolution_fits():
    layer = torch.nn.Conv1d(96, 96, 4, groups=96, padding=3).requires_grad_(False)
    torch.testing.assert_close(mf.compile(layer, x := torch.randn(1, 96, 8), **TWO_BY_TWO)(x), layer(x), **CLOSE)


def by_experts(x, weights, ids):
    return torch.bmm(weights[ids], x[:, :, None])[..., 0]


@TARGETS
@pytest.mark.parametrize("tokens", [2, 45, 600])
@pytest.mark.slow
def test_each_token_takes_its_own_expert(tokens, steering):
    check(by_experts, torch.randn(tokens, 40), torch.randn(6, 50, 40), torch.randint(1, 5, (tokens,)), **steering)


@pytest.mark.parametrize("tokens", [2, 5])
def test_experts_that_are_not_in_use_are_not_read(tokens):
    x, weights = mf.Tensor((tokens, 512), "bf16"), torch.zeros(16, 512, 512, dtype=torch.bfloat16)
    model = compiled(lambda x, ids: by_experts(x, weights, ids), x, torch.arange(tokens) % 2, **TWO_BY_TWO)
    product = next(launch for launch in model._launches if launch.plan.kernel == "matmul")
    counts = {name: (np.arange(16) < 2) * 3 for name in product.problem.integers if tokens > 4}
    assert 2 * weights[0].nbytes <= with_integers(product, counts).timing.dram_bytes < 3 * weights[0].nbytes


def test_tokens_are_drawn_from_the_softmax_of_the_best():
    g, count, logits = Graph("sample"), 4000, np.zeros(600, np.float32)
    logits[[3, 200, 300, 599]] = 1, 3, 2.5, 2
    settings = (g.constant(np.full((count, 1), value, np.float32)) for value in (2, 4))
    seeds = g.constant(np.random.default_rng(0).integers(2**31, size=(count, 1), dtype=np.int32))
    drawn = value_of(sampling.drawn(g, g.constant(np.tile(logits, (count, 1))), *settings, seeds))
    weights = np.exp(logits / 2) * (logits >= 1)
    shares = np.bincount(drawn.ravel(), minlength=600) / count
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=4 * 0.5 / count**0.5)  # Four deviations.
    assert not shares[logits == 0].any()


def test_aligned_corners_meet_at_a_scale_that_gives_no_whole_size(tmp_path):
    onnx = pytest.importorskip("onnx")
    helper, scales = onnx.helper, onnx.numpy_helper.from_array(np.float32([1, 1, 1.5]), "scales")
    node = helper.make_node(
        "Resize", ["x", "", "scales"], ["y"], mode="linear", coordinate_transformation_mode="align_corners"
    )
    given, result = (helper.make_tensor_value_info(name, 1, [1, 1, size]) for name, size in (("x", 7), ("y", 10)))
    onnx.save(helper.make_model(helper.make_graph([node], "g", [given], [result], [scales])), tmp_path / "m.onnx")
    resized = mf.compile(tmp_path / "m.onnx", target="cpu", tune=False)(np.arange(7, dtype=np.float32)[None, None])
    np.testing.assert_allclose(resized.ravel(), np.linspace(0, 6, 10), rtol=2**-21)


def test_a_floor_division_does_not_overflow_at_the_ends_of_its_type():
    check(lambda a, b: a // b, torch.tensor([127, -128, 5]).char(), torch.tensor([[3], [-3]]).char(), **CPU)


def test_any_of_bytes_is_one_or_zero():
    check(lambda x: (x.any(1), x.any(), x.any(())), torch.tensor([[0, 5], [0, 0]], dtype=torch.uint8), **CPU)


def test_the_mean_of_a_window_of_integers_is_exact():
    x = torch.arange(16).reshape(1, 1, 4, 4) + 2**26
    assert torch.equal(compiled(lambda x: torch.nn.functional.avg_pool2d(x, 2), x, **CPU)(x), x[..., ::2, ::2] + 2)


def test_attention_whose_keys_are_a_stack_of_weights():
    q, keys = torch.randn(4, 17, 4), torch.randn(4, 17, 4)
    check(lambda q: (q @ keys.mT / 2).softmax(-1) @ q, q, **CPU)
