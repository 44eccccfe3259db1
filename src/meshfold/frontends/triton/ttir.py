"""Asks Triton's own compiler for a kernel's TTIR, and reads that as unregistered xDSL operations."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import triton
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.compiler.code_generator import CodeGenerator
from triton.language import dtype
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.ir import Operation
from xdsl.parser import Parser

from meshfold.errors import Error
from meshfold.frontends.launching import defined_at
from meshfold.frontends.triton import stand_ins
from meshfold.frontends.triton.pointers import as_pointer, is_pointer

_LIBRARIES = str(Path(triton.__file__).parent), stand_ins.__file__, "/helion/runtime/", "/torch/_inductor/runtime/"
"""An operation in such a file has the line that called it."""

stands_for: dict[tuple[str, int], tuple[str, int]] = {}
"""For a file and line of generated Triton, those that the user wrote."""


def trace(function: Any, signature: dict[str, Any], arguments: Mapping[str, Any]) -> Operation:
    """The `tt.func` of a launch. Its arguments are those of `runtime_arguments`."""
    constants = _constants(signature, arguments)
    try:
        with warnings.catch_warnings(action="ignore"), _with_stand_ins():
            text = _compile(function, signature, constants)
    except CompilationError as error:
        raise _refusal(function, error) from None
    context = Context(allow_unregistered=True)
    context.load_dialect(Builtin)
    traced = Parser(context, _with_quoted_constants(_with_users_lines(text))).parse_module().body.block.first_op
    assert traced
    return traced


@contextmanager
def _with_stand_ins() -> Iterator[None]:
    theirs = CodeGenerator.call_JitFunction

    def call(generator: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        return theirs(generator, stand_ins.STAND_INS.get(function.fn, function), *args, **kwargs)

    CodeGenerator.call_JitFunction = call
    try:
        yield
    finally:
        CodeGenerator.call_JitFunction = theirs


def signature_of(function: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Each parameter's type, as Triton spells it."""
    return {p.name: _type_of(function, p, arguments[p.name]) for p in function.params}


def runtime_arguments(signature: Mapping[str, Any], arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    parts = (
        (name, part) for name, kind in signature.items() if kind != "constexpr" for part in _parts(arguments[name])
    )
    return [(name, as_pointer(part) if is_pointer(part) else part) for name, part in parts]


def specialisation(function: Any, signature: Mapping[str, Any], arguments: Mapping[str, Any]) -> tuple[object, ...]:
    """All that `trace` depends on, the globals that the kernel reads included."""
    constants = _constants(signature, arguments)
    sources = [each.cache_key for each in (function, *constants.values()) if isinstance(each, JITFunction)]
    used = [scope.get(name) for (name, _), (_, scope) in function.used_global_vals.items()]
    return function.fn.__code__, *sources, *signature.values(), repr((constants, used))


def _constants(signature: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name, kind in signature.items() if kind == "constexpr"}


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [part for item in value for part in _parts(item)]
    if not isinstance(value, TensorDescriptor):
        return [value]
    # What stands for the descriptor itself comes first, and then its sizes again, as the kernel's own code sees them.
    sizes = *value.shape, *value.strides
    return [value.base, *sizes, value.padding == "nan", value.round_f32_to_tf32, *sizes]


def _type_of(function: Any, parameter: Any, value: Any) -> Any:
    if parameter.is_constexpr:
        return "constexpr"
    if isinstance(value, (bool, np.bool_)):
        return "u1"
    if isinstance(value, (int, np.integer)):
        return str(parameter.annotation_type or _narrowest_integer(int(value)))
    if isinstance(value, float | np.floating):
        return "fp32"
    if value is None or isinstance(value, str | dtype | JITFunction):
        return "constexpr"
    if isinstance(value, tuple):
        return tuple(_type_of(function, parameter, item) for item in value)
    if isinstance(value, TensorDescriptor):
        return f"tensordesc<{_type_of(function, parameter, value.base)[1:]}{list(value.block_shape)}>"
    if is_pointer(value):
        try:
            return "*" + as_pointer(value).element
        except Error as error:
            raise Error(f"{defined_at(function.fn)}: {parameter.name}: {error}") from None
    raise Error(f"{function.__name__}: {parameter.name} is a {type(value).__name__}. Pass a tensor or a number.")


def _narrowest_integer(value: int) -> str:
    if -(2**31) <= value < 2**31:
        return "i32"
    return "i64" if value < 2**63 else "u64"


def _compile(function: Any, signature: dict[str, str], constants: dict[str, Any]) -> str:
    target = GPUTarget("cuda", arch=90, warp_size=32)  # An H100, which has fp8 and descriptors. None need be here.
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options({"sanitize_overflow": False})
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(function, signature, constants)
    module = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    manager = ir.pass_manager(context)
    for add in (
        passes.common.add_inliner,
        passes.ttir.add_rewrite_tensor_descriptor_to_pointer,
        passes.common.add_canonicalizer,
        passes.common.add_cse,
        passes.common.add_symbol_dce,
    ):
        add(manager)
    manager.run(module, "meshfold")
    # The bindings print generic form only for a module that fails to verify, which this attribute ensures.
    module.set_attr("generic", ir.builder(context).get_bool_attr(True))
    return str(module.str())


def _refusal(function: Any, error: Any) -> Error:
    code, cause = function.fn.__code__, error
    while cause.__cause__:
        cause = cause.__cause__
    line = function.starting_line_number + getattr(error.node, "lineno", 1) - 1 + _decorator_lines(function)
    reason = getattr(cause, "error_message", None) or str(cause)
    return Error(f"{code.co_filename}:{line}: Triton cannot compile this: {reason}")


def _decorator_lines(function: Any) -> int:
    return next(number for number, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))


def _with_users_lines(text: str) -> str:
    """Each location is a tree of aliases, names and call sites. It becomes the first line in that of the user's own."""
    aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))

    @cache
    def users_line(location: str) -> str:
        if direct := re.fullmatch(r'"(.*)":(\d+):\d+', location):
            if origin := stands_for.get((direct[1], int(direct[2]))):
                return f'"{origin[0]}":{origin[1]}:0'
            return "" if any(part in direct[1] for part in _LIBRARIES) else location
        return next(filter(None, (users_line(aliases[inner]) for inner in re.findall(r"#loc\d*", location))), "")

    text = re.sub(r"^#loc.*\n", "", text, flags=re.MULTILINE)
    return re.sub(
        r'loc\("[^"]*"\((#loc\d*)\)\)|loc\((callsite\([^()]*\)|#loc\d*)\)',
        lambda m: f"loc({users_line(m[1] or m[2]) or 'unknown'})",
        text,
    )


def _with_quoted_constants(text: str) -> str:
    """xDSL misreads hexadecimal floats."""
    return re.sub(
        r'("arith.constant"\(\) <\{value = )(?:dense<([^>]*)>|([^ }]+))[^}]*', lambda m: f'{m[1]}"{m[2] or m[3]}"', text
    )
