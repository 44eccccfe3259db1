"""A launch's `kernel.py`: the helpers that it uses, a kernel and a launcher for each form, and the configurations."""

import ast
import textwrap
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from meshfold.backends.gpu.configuration import Configuration, Form, configure
from meshfold.backends.gpu.kernel import KernelWriter
from meshfold.backends.gpu.wrapping import WIDTH, wrap
from meshfold.backends.gpu.writer import Writer
from meshfold.backends.names import identifiers, plain
from meshfold.backends.python import Lengths
from meshfold.backends.request import Item
from meshfold.dtypes import DType
from meshfold.plan.problem import Problem

_IMPORTS = {
    "partial": "from functools import partial\n",
    "torch": "import torch",
    "triton": "import triton",
    "tl": "import triton.language as tl",
    "libdevice": "from triton.language.extra import libdevice",
}


def support(name: str) -> str:
    return (files(__package__) / "support" / name).read_text()


def torch_type(dtype: DType) -> str:
    return f"torch.{dtype.numpy.name}"


def kernel_source(item: Item) -> str:
    problem, title = item.problem, item.problem.kernel.title.data
    stem = identifiers([title])[title].removesuffix("_kernel")
    forms: dict[Form, _Function] = {}
    rows = []
    for version in item.versions:
        configuration = configure(problem, version.plan)
        if configuration.form not in forms:
            name = f"{stem}_kernel{len(forms) + 1 if forms else ''}"
            forms[configuration.form] = _Function(problem, configuration, name)
        microseconds = problem.machine.seconds(version.cycles) * 1e6
        rows.append(f"    {forms[configuration.form].call(configuration)},  # {microseconds:.4g} us, simulated")
    parts = [text for function in forms.values() for text in (function.kernel(), function.launcher())]
    parts.append("\n".join(["# The first is the one in use.", "CONFIGS = [", *rows, "]"]))
    own = "\n".join(wrapped for line in "\n\n\n".join(parts).split("\n") for wrapped in wrap(line))
    body = "\n\n\n".join([*_helpers_for(own), own])
    used = _names(body)
    imports = "\n".join(line for name, line in _IMPORTS.items() if name in used)
    heading = textwrap.fill(plain(item.versions[0].description.partition("\n")[0]), WIDTH)
    return f'"""Written by meshfold.\n\n{heading}\n"""\n\n{imports}\n\n\n{body}\n'


def _names(source: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


@cache
def _helpers() -> dict[str, str]:
    source, found = support("helpers.py"), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = f"@triton.jit\n{ast.get_source_segment(source, node)}"
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = ast.unparse(node)
    return found


def _helpers_for(text: str) -> list[str]:
    """Those that `text` names, and those that they name. Each is defined before its users."""
    needed, named = list[str](), _names(text)
    for name, source in reversed(_helpers().items()):
        if name in named:
            needed.insert(0, source)
            named |= _names(source)
    return needed


class _Function:
    """The kernel for one form, and the function that launches it."""

    def __init__(self, problem: Problem, configuration: Configuration, name: str) -> None:
        taken = [*_helpers(), *(_IMPORTS.keys() - {"partial"}), name]
        self.name, self.code = name, Writer(problem, configuration.form, taken)
        pointers = [self.code.pointer(tensor) for tensor in problem.tensors]
        self.lengths = {name: self.code.length(name) for name in problem.kernel.dims}
        self.arguments = [*pointers, *self.lengths.values()]
        self.constants = [self.code.constant(axis, role) for axis, role, _ in configuration.constants]
        self.writer = KernelWriter(self.code)
        self.writer.write()
        self.workspaces = dict(self._workspaces())

    def kernel(self) -> str:
        parameters = [*self.arguments, *self.workspaces, *(f"{name}: tl.constexpr" for name in self.constants)]
        decorator = f"@triton.jit(do_not_specialize={[*self.lengths.values()]})" if self.lengths else "@triton.jit"
        return "\n".join([decorator, f"def {self.name}({', '.join(parameters)}):", *self.code.lines])

    def launcher(self) -> str:
        form = self.code.form
        counts = [self.writer.blocks(axis, Lengths(self.lengths).text) for axis in form.grid]
        if form.split:
            counts.append(self.writer.parts())
        lines = [f"programs = {' * '.join(counts) or 1}"]
        lines += [f"{name} = {made}" for name, made in self.workspaces.items()]
        flags = ["enable_fp_fusion=True"]
        if self.writer.accessor.asserts:
            # Assertions are compiled in only with `debug`, which would otherwise check for overflow as well.
            flags += ["debug=True", "sanitize_overflow=False"]
        passed = ", ".join([*self.arguments, *self.workspaces, *self.constants, *flags, "**options"])
        head = f"def launch_{self.name}({', '.join([*self.arguments, *self.constants, '**options'])}):"
        return "\n    ".join([head, *lines, f"{self.name}[(programs,)]({passed})"])

    def call(self, configuration: Configuration) -> str:
        values = [f"{self.code.constant(axis, role)}={value}" for axis, role, value in configuration.constants]
        values += [f"num_warps={configuration.warps}", f"num_stages={configuration.stages}"]
        return f"partial(launch_{self.name}, {', '.join(values)})"

    def _workspaces(self) -> Iterator[tuple[str, str]]:
        """The name of each tensor that merging needs, and the call that makes it."""
        device = f"device={self.arguments[0]}.device"
        for name in self.writer.partials:
            held = self.writer.computer.held(name)
            size = " * ".join(["programs", *map(self.code.width, held.dimensions)])
            yield self.code.name(name, "parts"), f"torch.empty({size}, dtype={torch_type(held.dtype)}, {device})"
        if self.writer.partials:
            yield "arrivals", f"torch.zeros(programs, dtype=torch.int32, {device})"
