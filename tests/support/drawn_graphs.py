"""A Hypothesis strategy for small PyTorch modules, and a check of them against PyTorch in float64."""

import math

import torch
from hypothesis import reject
from hypothesis import strategies as st
from torch.nn import functional

import meshfold as mf

SIZES = st.sampled_from([4, 1, 2, 3, 6, 8, 17, 32, 33])
MOST_ELEMENTS = 20_000
STEP_ERROR = 2**-20
"""What one step in f32 may be off by, as a share of its largest result: 16 roundings."""
TARGETS = {
    "cpu": {"target": "cpu"},
    "wormhole": {"target": "wormhole", "set": {"chip.array.shape": "2x2"}},
}


class Drawn(torch.nn.Module):
    """Each step is a function of earlier values. The first values are the inputs and the weights."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.random = draw, torch.Generator().manual_seed(0)
        self.inputs, self.weights = [], torch.nn.ParameterList()
        self.steps, self.examples, self.outputs = [], [], []

    def forward(self, *inputs, noise=None):
        given = {"input": iter(inputs), "weight": iter(self.weights)}
        values = []
        for function, operands in self.steps:
            if function in given:
                values.append(next(given[function]).to(inputs[0].dtype))
            else:
                value = function(*(values[number] for number in operands))
                values.append(noise(value) if noise else value)
        return tuple(values[number] for number in self.outputs)

    def given(self, *shape, role=None):
        """Adds an input or a weight, and returns its number."""
        role = role or self.draw(st.sampled_from(["weight", "input"]))
        example = torch.randn(shape, generator=self.random)
        (self.inputs if role == "input" else self.weights).append(example)
        return self._add(role, (), example)

    def of_shape(self, *shape):
        """An earlier value or a new one."""
        earlier = [number for number, example in enumerate(self.examples) if example.shape == shape]
        return self.draw(st.sampled_from(earlier)) if earlier and self.draw(st.booleans()) else self.given(*shape)

    def step(self, function, *operands):
        example = function(*(self.examples[number] for number in operands))
        if example.numel() > MOST_ELEMENTS:
            reject()
        return self._add(function, operands, example)

    def _add(self, function, operands, example):
        self.steps.append((function, operands))
        self.examples.append(example)
        return len(self.steps) - 1

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def dimension(self, shape):
        return self.draw(st.integers(0, len(shape) - 1))


def unary(g, x, shape):
    functions = torch.relu, torch.tanh, torch.sigmoid, torch.neg, torch.abs, torch.sin, functional.gelu, functional.silu
    others = lambda x: x * 0.25 + 1, lambda x: x.clamp(-0.5, 1), lambda x: (x * x + 1).rsqrt(), lambda x: x / 3
    return g.step(g.one_of(*functions, *others), x)


def binary(g, x, shape):
    broadcast = [g.one_of(size, size, 1) for size in shape][g.one_of(0, 0, len(shape) - 1) :]
    operands = g.draw(st.permutations([x, g.of_shape(*broadcast)]))
    return g.step(g.one_of(torch.add, torch.sub, torch.mul, torch.maximum, lambda x, y: x / (y * y + 1)), *operands)


def select(g, x, shape):
    """Only a value that is given is compared, so that rounding decides no branch."""
    return g.step(lambda x, y, test: torch.where(test > 0, x, y), x, g.of_shape(*shape), g.given(*shape[-1:]))


def linear(g, x, shape):
    width = g.draw(SIZES)
    return g.step(functional.linear, x, g.of_shape(width, shape[-1]), g.given(width))


def product(g, x, shape):
    return g.step(lambda x, y: x @ y.mT / math.sqrt(shape[-1]), x, g.of_shape(*shape))


def attention(g, x, shape):
    is_causal = g.draw(st.booleans())

    def attend(q, k, v):
        scores = q @ k.mT / math.sqrt(shape[-1])
        if is_causal:
            scores = scores.masked_fill(torch.ones(shape[-2], shape[-2], dtype=torch.bool).triu(1), -torch.inf)
        return scores.softmax(-1) @ v

    return g.step(attend, x, g.of_shape(*shape), g.of_shape(*shape))


def reduce(g, x, shape):
    function, along = g.one_of(torch.sum, torch.mean, torch.amax, torch.amin), g.dimension(shape)
    keeps = len(shape) == 2 or g.draw(st.booleans())
    return g.step(lambda x: function(x, along, keeps), x)


def along_a_line(g, x, shape):
    function, along = g.one_of(torch.softmax, torch.log_softmax, torch.cumsum), g.dimension(shape)
    return g.step(lambda x: function(x, along), x)


def norm(g, x, shape):
    function = g.one_of(functional.layer_norm, functional.rms_norm)
    return g.step(lambda x, weight: function(x, shape[-1:], weight, eps=0.01), x, g.given(shape[-1]))


def permute(g, x, shape):
    order = g.draw(st.permutations(range(len(shape))))
    return g.step(lambda x: x.permute(order), x)


def reshape(g, x, shape):
    left, sizes = math.prod(shape), []
    for _ in range(g.draw(st.integers(1, 3))):
        sizes.append(g.one_of(*(size for size in range(1, 70) if left % size == 0)))
        left //= sizes[-1]
    return g.step(lambda x: x.reshape(*sizes, left), x)


def part(g, x, shape):
    along = g.dimension(shape)
    start = g.draw(st.integers(0, shape[along] - 1))
    taken = slice(start, g.draw(st.integers(start + 1, shape[along])), g.one_of(1, 1, 2, 3))
    return g.step(lambda x: x[(*[slice(None)] * along, taken)], x)


def rearrange(g, x, shape):
    along = g.dimension(shape)
    order = torch.randint(shape[along], (g.draw(SIZES),), generator=g.random)
    functions = (
        lambda x: x.flip(along),
        lambda x: x.roll(1, along),
        lambda x: x.index_select(along, order),
        lambda x: functional.pad(x, (1, 2, 0, 1), value=0.5),
        lambda x: x.tril(),
        lambda x: x.repeat_interleave(2, along),
    )
    return g.step(g.one_of(*functions), x)


def join(g, x, shape):
    along = g.dimension(shape)
    other = [g.one_of(size, 3) if number == along else size for number, size in enumerate(shape)]
    return g.step(lambda x, y: torch.cat([x, y], along), x, g.of_shape(*other))


def slide(g, x, shape):
    """A convolution or a pooling, of the last three dimensions as channels, height and width."""
    x = g.step(lambda x: x.reshape(-1, *(1, *shape)[-3:]), x)
    channels, size, stride = (1, *shape)[-3], g.one_of(3, 1), g.one_of(1, 2)
    if pool := g.one_of(None, None, functional.max_pool2d, functional.avg_pool2d):
        return g.step(lambda x: pool(x, size, stride, size // 2), x)
    groups, dilation = g.one_of(1, 1, channels), g.one_of(1, 1, 2)
    filters = g.given(groups * g.one_of(1, 2, 5), channels // groups, size, size)
    return g.step(
        lambda x, w: functional.conv2d(x, w, None, stride, size // 2 * dilation, dilation, groups), x, filters
    )


LAYERS = unary, binary, select, linear, product, attention, reduce, along_a_line, norm
MOVES = permute, reshape, part, rearrange, join, slide


def draw_module(draw):
    g = Drawn(draw)
    results = [g.given(*draw(st.lists(SIZES, min_size=2, max_size=3)), role="input")]
    for _ in range(draw(st.integers(2, 6))):
        x = g.one_of(results[-1], results[-1], *results)
        results.append(g.one_of(*LAYERS, *MOVES)(g, x, tuple(g.examples[x].shape)))
    g.outputs = sorted({results[-1], g.one_of(*results[1:])})
    return g.requires_grad_(False)


def check_graph(draw, target):
    """The tolerance is eight times the most that a step's error, put into every step at random, moves a result."""
    module = draw_module(draw)
    wide = [each.double() for each in module.inputs]

    def noise(value):
        return value + torch.randn(value.shape, generator=module.random) * STEP_ERROR * value.abs().max()

    expected, disturbed = module(*wide), [module(*wide, noise=noise) for _ in range(4)]
    results = mf.compile(module, *module.inputs, **TARGETS[target], tune=False)(*module.inputs)
    for result, right, *others in zip(results, expected, *disturbed, strict=True):
        tolerance = 8 * max((other - right).abs().max().item() for other in others)
        torch.testing.assert_close(result.double(), right, rtol=0, atol=tolerance)
