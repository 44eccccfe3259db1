"""Short ways to write KTIR, and to run it without a plan."""

import math

import numpy as np

from meshfold.frontends.ktir.function import read_ktir
from meshfold.ir.interpreter import interpret


def sizes(shape, element):
    return "x".join([*map(str, shape), element])


def box(shape, corner=None):
    dims = [f"d{d}" for d in range(len(shape))]
    ends = zip(dims, corner or [0] * len(shape), shape, strict=True)
    return f"affine_set<({', '.join(dims)}) : ({', '.join(f'{d} >= {at}, {d} <= {at + n - 1}' for d, at, n in ends)})>"


class Text:
    """A function's body. Each view is named after its base, with `_view` added."""

    def __init__(self, arguments, grid=(1,), element="f32"):
        self.arguments, self.grid, self.element, self.views = arguments, list(grid), element, {}
        self.lines = [f"%c{n} = arith.constant {n} : index" for n in (0, 1, 2, 3, 4, 8, 16, 32)]

    def __str__(self):
        typed = ", ".join(f"%{name}" if ":" in name else f"%{name}: index" for name in self.arguments.split())
        body = "\n  ".join(self.lines)
        return f"func.func @kernel({typed}) attributes {{grid = {self.grid}}} {{\n  {body}\n  return\n}}\n"

    def add(self, text):
        """`T<4x8>` stands for a tensor of the default element type."""
        for part in text.split("T<")[1:]:
            shape = part.partition(">")[0]
            text = text.replace(f"T<{shape}>", f"tensor<{shape}{'x' * bool(shape)}{self.element}>")
        self.lines += [line.strip() for line in text.strip().splitlines()]
        return self

    def view(self, base, shape, element=None, strides=None, corner=None, space="global", name=None):
        name, strides = name or base, strides or [math.prod(shape[d + 1 :]) for d in range(len(shape))]
        self.views[name] = kind = f"memref<{sizes(shape, element or self.element)}>"
        return self.add(
            f"%{name}_view = ktdp.construct_memory_view %{base}, sizes: {list(shape)}, strides: {list(strides)} "
            f"{{coordinate_set = {box(shape, corner)}, memory_space = #ktdp.memory_space<{space}>}} : {kind}"
        )

    def load(self, result, view, at, shape, **tile):
        kinds = self._tile(view, at, shape, **tile)
        return self.add(f"%{result} = ktdp.load %tile{len(self.lines)} : {kinds[0]} -> {kinds[1]}")

    def store(self, value, view, at, shape, **tile):
        kinds = self._tile(view, at, shape, **tile)
        return self.add(f"ktdp.store %{value}, %tile{len(self.lines)} : {kinds[1]}, {kinds[0]}")

    def _tile(self, view, at, shape, points=None, order=None):
        dims, kind = ", ".join(f"d{d}" for d in range(len(shape))), f"!ktdp.access_tile<{sizes(shape, 'index')}>"
        self.add(
            f"%tile{len(self.lines) + 1} = ktdp.construct_access_tile %{view}_view[{at}] "
            f"{{access_tile_set = {points or box(shape)}, "
            f"access_tile_order = affine_map<({dims}) -> ({order or dims})>}} : {self.views[view]} -> {kind}"
        )
        return kind, f"tensor<{sizes(shape, self.views[view].split('x')[-1][:-1])}>"


def all_reduce(result, partial, shape, members, groups, combine="arith.addf"):
    future = f"!ktdp.tile_future<T<{shape}>, groups = affine_set<(g) : (g >= 0, g <= {groups - 1})>>"
    return f"""
    %future = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(i)[g] : ({members})> -> {future} {{
      ^bb0(%group: index):
        ktdp.yield_partial %{partial} : T<{shape}>
    }}
    %nothing = arith.constant dense<0.0> : T<{shape}>
    %{result} = ktdp.inter_tile_reduce(%future) consumer_tiles_per_group = affine_set<(i)[g] : ({members})>,
        identity(%nothing : T<{shape}>) : {future} -> T<{shape}> {{
      ^bb0(%a: T<{shape}>, %b: T<{shape}>):
        %both = {combine} %a, %b : T<{shape}>
        ktdp.yield_reduced %both : T<{shape}>
    }}"""


def _function_in(text, folder):
    (path := folder / "kernel.mlir").write_text(str(text))
    return read_ktir(path)


def kernels_in(text, folder):
    return _function_in(text, folder).kernels({})


def interpreted(text, folder, **given):
    """All its tensors after the reference interpreter has run it. One that is not given starts as zeros."""
    function = _function_in(text, folder)
    arrays = {name: np.zeros(tensor.shape, tensor.dtype.numpy) for name, tensor in function.tensors_for({}).items()}
    arrays |= given
    for kernel in function.kernels({}):
        own = {name: arrays[name].reshape(tensor.shape) for name, tensor in kernel.tensors.items()}
        arrays |= {name: result.values.reshape(arrays[name].shape) for name, result in interpret(kernel, own).items()}
    return arrays
