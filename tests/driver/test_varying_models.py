"""Models with run-time lengths: as modules, as ONNX, and under torch.compile."""

import warnings

import pytest
from support.stages import TWO_BY_TWO

import meshfold as mf

torch = pytest.importorskip("torch")
nn = torch.nn

CPU = {"target": "cpu", "tune": False}
TARGETS = pytest.mark.parametrize("steering", [CPU, TWO_BY_TWO], ids=["cpu", "wormhole"])
CLOSE = {"rtol": 2**-13, "atol": 2**-13}
"""A dozen chained sums of up to a hundred f32 terms of size 1."""
BATCH, TOKENS = mf.Dim("batch", max=3), mf.Dim("tokens", max=40)


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "meshfold leaves")
        yield


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


FUNCTIONS = {
    "last": lambda x: x[:, -1] * 2,
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "flattened": lambda x: x.flatten(1).exp().sum(1),
    "joined": lambda x: torch.cat([x, x.flip(1), x[:, :1]], 1),
    "turned": lambda x: x.transpose(1, 2) @ x,
    "positions": lambda x: x * torch.arange(x.shape[1])[:, None] / x.shape[1],
    "running": lambda x: x.cumsum(1),
    "greatest": lambda x: x.argmax(1),
    "heads": lambda x: x.view(x.shape[0], -1, 3, 4).transpose(1, 2).flatten(0, 1).softmax(1),
}


@TARGETS
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_operators(name, steering):
    compiled = mf.compile(Of(FUNCTIONS[name]), mf.Tensor((BATCH, TOKENS, 12), "f32"), **steering)
    for batch, tokens in ((1, 1), (2, 33), (3, 40), (3, 7)):
        x = torch.randn(batch, tokens, 12)
        torch.testing.assert_close(compiled(x), FUNCTIONS[name](x), **CLOSE)


@pytest.mark.parametrize(("source", "steering"), [("module", TWO_BY_TWO), ("onnx", CPU)], ids=["wormhole", "cpu"])
@pytest.mark.slow
@pytest.mark.thorough
def test_a_transformer(source, steering, tmp_path):
    from support.modules import Block

    block = model = Block().eval()
    if source == "onnx":
        pytest.importorskip("onnx")
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "tokens"}}}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(block, (torch.zeros(2, 5, 48),), model := tmp_path / "m.onnx", dynamo=False, **names)
    compiled = mf.compile(model, mf.Tensor((BATCH, TOKENS, 48), "f32"), **steering)
    assert [launch.plan.kernel for launch in compiled._launches].count("attention") == 1
    for batch, tokens in ((1, 1), (2, 33), (3, 40)):
        x = torch.randn(batch, tokens, 48)
        torch.testing.assert_close(compiled(x), block(x), **CLOSE)


def test_a_symbolic_dimension_on_the_command_line(call, tmp_path):
    graphs = pytest.importorskip("support.graphs")
    path = graphs.saved(tmp_path, "float[rows,8] x, float[8,5] w", "float[] y", "p = MatMul(x, w) y = Softmax(p)")
    status, output, _ = call("run", path, "-t", "cpu", "--no-tune", "--dim", "rows=90", "--at", "rows=7")
    assert status == 0 and "values      ok" in output


def test_a_model_that_limits_its_length_says_so():
    table = torch.randn(30, 12)
    with pytest.raises(mf.Error, match="lower their maxima"):
        mf.compile(Of(lambda x: x + table[: x.shape[0]]), mf.Tensor((TOKENS, 12), "f32"), **CPU)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.slow
def test_torch_compile_plans_a_few_times_for_growing_shapes(dynamic):
    torch.compiler.reset()
    model, planned = nn.Sequential(nn.Linear(12, 20), nn.LayerNorm(20)), []
    run = torch.compile(model, backend="meshfold", dynamic=dynamic, options=CPU | {"planned": planned})
    for rows in (*range(1, 40), 300, 700, 5):
        torch.testing.assert_close(run(x := torch.randn(rows, 12)), model(x), **CLOSE)
    assert len(planned) <= 3
