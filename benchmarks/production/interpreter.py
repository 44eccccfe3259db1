"""Runs a case on Triton's own interpreter, which checks its call and its reference without meshfold.

The interpreter falls short of the compiler in a few ways that these kernels meet. A function here mends each.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import (
    ASTTransformer,
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)
from triton.runtime.jit import JITFunction

from production.serving import FP8

LIBDEVICE = {
    "erf": torch.erf,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "log": torch.log,
    "log1p": torch.log1p,
    "pow": torch.pow,
    "rsqrt": torch.rsqrt,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    "round": lambda x: (x + x.sign() / 2).trunc(),
}


def on_blocks(function: Callable) -> Callable:
    def apply(first: tl.tensor, *rest: object) -> tl.tensor:
        operands = (torch.tensor(each.handle.data) if isinstance(each, tl.tensor) else each for each in (first, *rest))
        return tl.tensor(TensorHandle(function(*operands).numpy(), first.handle.dtype), first.type)

    return apply


def supply_libdevice() -> None:
    for name, function in LIBDEVICE.items():
        for library in (libdevice, cuda_libdevice):
            setattr(library, name, on_blocks(function))


def make_counters_tensors() -> None:
    """Kernels call `.to` on them. The interpreter makes a tensor of whatever is assigned."""

    def visit_loop(transformer: ASTTransformer, loop: ast.For) -> ast.AST:
        if ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
            (assignment,) = ast.parse(f"{loop.target.id} = {loop.target.id}").body
            loop.body.insert(0, assignment)
        return transformer.generic_visit(loop)

    ASTTransformer.visit_For = visit_loop


def keep_masks_boolean() -> None:
    """Some arrive as integers, which the interpreter's loads and stores reject."""
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def boolean(mask: TensorHandle) -> TensorHandle:
        return TensorHandle(mask.data.astype(bool), tl.int1)

    def masked_load(builder, pointers, mask, *rest):
        return load(builder, pointers, boolean(mask), *rest)

    def masked_store(builder, pointers, values, mask, *rest):
        return store(builder, pointers, values, boolean(mask), *rest)

    InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = masked_load, masked_store


def round_fp8_to_nearest() -> None:
    """The interpreter's own rounding loses a carry into the exponent."""
    convert = InterpreterBuilder.create_fp_to_fp

    def converted(builder, source, target, rounding):
        if target.scalar != tl.float8e4nv:
            return convert(builder, source, target, rounding)
        return TensorHandle(torch.tensor(source.data).to(FP8).view(torch.uint8).numpy(), target.scalar)

    InterpreterBuilder.create_fp_to_fp = converted


def supply_compiler_attributes() -> None:
    """FlagGems pastes a function's source into the kernels that it generates, and unwraps types as constexprs."""
    InterpretedFunction.src = property(lambda function: JITFunction(function.fn).src)
    InterpretedFunction.cache_key = property(lambda function: f"interpreted_{function.fn.__name__}")
    InterpretedFunction.__globals__ = property(lambda function: function.fn.__globals__)
    tl.dtype.value = property(lambda dtype: dtype)


def leave_arguments_in_place() -> None:
    """They are on the CPU already, and the interpreter cannot copy the views that FlagGems passes for tensors."""
    GridExecutor._init_args_hst = lambda executor, args, keywords: (args, keywords)
    GridExecutor._restore_args_dev = lambda *args: None


def show_language_to_helpers() -> None:
    """The interpreter insists on finding it among a helper's globals, even if the helper only adds."""
    call = InterpretedFunction.__call__

    def called(function, *args, **keywords):
        function.fn.__globals__.setdefault("tl", tl)
        return call(function, *args, **keywords)

    InterpretedFunction.__call__ = called


@contextmanager
def interpreted() -> Iterator[list]:
    """Needs TRITON_INTERPRET=1 from before Triton's import. Gives no launches, as meshfold plans none."""
    supply_libdevice()
    make_counters_tensors()
    keep_masks_boolean()
    round_fp8_to_nearest()
    supply_compiler_attributes()
    leave_arguments_in_place()
    show_language_to_helpers()
    # Timing needs a GPU. When all configurations tie, the first wins.
    Autotuner._bench = lambda *args, **keywords: [0.0, 0.0, 0.0]
    yield []
