"""What changes between calls under torch.compile, and graphs that are hard to trace."""

import warnings

import pytest
from support.stages import TWO_BY_TWO

torch = pytest.importorskip("torch")

CPU = {"target": "cpu", "tune": False}
CLOSE = {"rtol": 2**-16, "atol": 2**-16}
"""A few sums of 32 f32 terms of size 1."""


def compiled(function, options=CPU, **keywords):
    torch.compiler.reset()
    return torch.compile(
        function, backend="meshfold", options=options | {"planned": (planned := [])}, **keywords
    ), planned


class Cached(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(16, 32))
        self.scale = torch.nn.Parameter(torch.ones(3, 16))

    def forward(self, x):
        return x @ self.keys.T * self.scale


@pytest.mark.parametrize("options", [CPU, TWO_BY_TWO, CPU | {"freeze": True}], ids=["cpu", "wormhole", "frozen"])
def test_a_buffer_is_read_afresh_and_never_planned_again(options):
    with torch.inference_mode():
        module = Cached()
        run, planned = compiled(module, options)
        for row in (1, 2, 7):
            module.keys[row] = (x := torch.randn(3, 32))[0]
            torch.testing.assert_close(run(x), module(x), **CLOSE)
    assert len(planned) == 1


@pytest.mark.parametrize("options", [CPU, TWO_BY_TWO], ids=["cpu", "wormhole"])
def test_a_change_that_pytorch_does_not_count_is_seen_in_the_middle_of_a_parameter(options):
    module, x = Cached(), torch.randn(3, 32)
    module.keys.normal_()
    run, _ = compiled(module, options)
    with torch.no_grad():
        for value in (1, 5):
            module.scale.data.numpy()[1, 7] = value
            torch.testing.assert_close(run(x), module(x), **CLOSE)


def test_symbolic_sizes_and_floats():
    layer = torch.nn.LayerNorm(16)
    run, _ = compiled(lambda x, scale: layer(x) * scale, dynamic=True)
    with torch.no_grad(), warnings.catch_warnings(action="error", category=UserWarning):
        for rows, scale in ((5, 0.1), (7, 0.2), (5, 0.3)):
            torch.testing.assert_close(run(x := torch.randn(rows, 16), scale), layer(x) * scale, **CLOSE)


def test_a_graph_that_maps_over_a_batch_and_writes_in_place():
    def function(x):
        y = x.clone()
        y[0] += 1
        return torch.vmap(lambda row: row * row.sum())(y)

    torch.testing.assert_close(compiled(function)[0](x := torch.randn(4, 8)), function(x), **CLOSE)


def test_a_mode_is_taken():
    torch.compiler.reset()
    run = torch.compile(lambda x: x + 1, backend="meshfold", mode="reduce-overhead")
    assert run(torch.ones(3)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("layer", ["Softplus", "ELU", "Mish"])
def test_an_activation_can_be_emitted(layer, tmp_path):
    module, x = getattr(torch.nn, layer)(), torch.randn(32, 32)
    run, planned = compiled(module, TWO_BY_TWO)
    torch.testing.assert_close(run(x), module(x), **CLOSE)
    assert planned[0].emit("metalium", tmp_path)


def test_parameters_that_start_at_an_odd_byte_are_read_where_they_lie():
    """As they do when they are mapped from a safetensors file."""
    model, ids = torch.nn.Sequential(torch.nn.Embedding(9, 32), torch.nn.Linear(32, 37)), torch.tensor([[8, 0, 3]])
    for parameter in model.parameters():
        room = bytearray(1 + parameter.nbytes)
        odd = torch.frombuffer(room, dtype=torch.float32, offset=1).view(parameter.shape)
        parameter.data = odd.copy_(parameter.data)
    with torch.no_grad():
        torch.testing.assert_close(compiled(model)[0](ids), model(ids), **CLOSE)
