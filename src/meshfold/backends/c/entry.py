"""The entry point, which checks its tensors and makes each launch in turn, and a `main` that calls it."""

import math
from collections.abc import Iterator

from meshfold.backends.c import scalars
from meshfold.backends.code import CCode
from meshfold.backends.coverage import Turn, turns
from meshfold.backends.names import identifiers, literal, plain
from meshfold.backends.request import Request
from meshfold.dtypes import Tensor, i64
from meshfold.ir.lengths import Dim, in_words


class Entry:
    """It takes the source's tensor arguments, then one for each tensor that the source makes and returns."""

    def __init__(self, request: Request) -> None:
        self.request, self.module = request, request.module
        self.symbol = f"meshfold_{identifiers([request.name])[request.name]}"
        self.code = CCode("int64_t")
        self._live: list[str] = []
        """The temporaries that must be released if the entry point returns early."""
        module = self.module
        results = {view.name: Tensor(view.shape, module.tensors[view.name].dtype) for view in module.results}
        self.parameters = {key: value for key, value in module.arguments.items() if isinstance(value, Tensor)}
        self.parameters |= {key: tensor for key, tensor in results.items() if key not in self.parameters}
        self.temporaries = {key: tensor for key, tensor in module.made.items() if key not in results}
        self.written = module.written

    def program_symbol(self, launch: int, rank: int) -> str:
        return f"{self.symbol}_launch{launch}_plan{rank}"

    def header(self) -> str:
        notes = [f"{self._name(key)}: {tensor}, {self._role(key)}" for key, tensor in self.parameters.items()]
        notes += [
            f"planned with {key} = {literal(value)}"
            for key, value in self.module.arguments.items()
            if key not in self.parameters
        ]
        lines = [
            f"#ifndef {self.symbol}_h",
            f"#define {self.symbol}_h",
            "",
            '#include "meshfold_runtime.h"',
            "",
            "// Written by meshfold. Returns NULL, or says why it stopped. The tensors must not overlap.",
            *(f"//   {plain(note)}." for note in notes),
            f"{self._head()};",
            "",
            "#endif",
        ]
        return "\n".join(lines) + "\n"

    def source(self) -> str:
        code = self.code
        self._read_lengths()
        for key, tensor in self.parameters.items():
            refusal = plain(f"{key} must be {tensor}, as it was planned")
            planned = f"(mf_tensor){self._described('NULL', tensor)}"
            code.line(f'if (!mf_matches({self._name(key)}, {planned})) return "{refusal}";')
        for launch, turn in enumerate(turns(self.module)):
            self._launch(launch, turn)
        code.line("return NULL;")
        lines = ["// Written by meshfold.", '#include "entry.h"', '#include "meshfold_numbers.h"', ""]
        for launch, item in enumerate(self.request.items):
            plans = [self.program_symbol(launch, rank) for rank in range(1, len(item.versions) + 1)]
            lines.append(f"extern const mf_program {', '.join(plans)};")
            lines += [f"#ifndef LAUNCH{launch}", f"#define LAUNCH{launch} {plans[0]}", "#endif", ""]
        return "\n".join([*lines, f"{self._head()} {{", *code.lines, "}"]) + "\n"

    def main(self) -> str:
        rows = [
            f"        {{{self._described('NULL', tensor)}, "
            f"{_truth(key in self.module.arguments)}, {_truth(key in self.written)}}},"
            for key, tensor in self.parameters.items()
        ]
        passed = ", ".join(f"given[{number}].tensor" for number in range(len(rows)))
        lines = [
            "",
            *self._opening_of_main(),
            "    parameter given[] = {",
            *rows,
            "    };",
            f"    read_arguments(given, {len(rows)});",
            f"    check({self.symbol}({passed}));",
            f"    write_results(given, {len(rows)});",
            "}",
        ]
        return "\n".join(lines) + "\n"

    def _opening_of_main(self) -> Iterator[str]:
        """Any run-time lengths are the words of the command."""
        dims = self.module.dims
        if not dims:
            yield "int main(void) {"
            return
        usage = plain("give " + " and ".join(f"{name}, from 1 to {most}" for name, most in dims.items()))
        yield "int main(int count, char **words) {"
        yield f'    if (count != {len(dims) + 1}) check("{usage}");'
        for number, (name, most) in enumerate(dims.items(), 1):
            length = self.code.length(name)
            yield f"    const int64_t {length} = atoll(words[{number}]);"
            yield f'    if ({length} < 1 || {length} > {most}) check("{usage}");'

    def _read_lengths(self) -> None:
        code = self.code
        for name, (key, dimension) in self.module.sources_of_lengths.items():
            given, length, most = self._name(key), code.length(name), self.module.dims[name]
            code.line(f"const int64_t {length} = {given}.rank > {dimension} ? {given}.shape[{dimension}] : 0;")
            refusal = plain(f"{name}, which is dimension {dimension} of {key}, must be 1 to {most}")
            code.line(f'if ({length} < 1 || {length} > {most}) return "{refusal}";')
        for test in self.module.requirements:
            refusal = plain(f"this was planned for {in_words(test)}")
            code.line(f'if (!({code.text(test)})) return "{refusal}";')

    def _described(self, data: str, tensor: Tensor) -> str:
        shape = f"(const int64_t[]){{{', '.join(map(self.code.text, tensor.sizes))}}}" if tensor.shape else "NULL"
        return f"{{{data}, {scalars.tag(tensor.dtype)}, {len(tensor.shape)}, {shape}}}"

    def _launch(self, launch: int, turn: Turn) -> None:
        code = self.code
        for key in (key for key in turn.made if key in self.temporaries):
            code.line(f"void *const {self._name(key)} = mf_allocate({self._bytes(key)});")
            with code.block(f"if (!{self._name(key)})"):
                code.line(*(f"mf_release({self._name(other)});" for other in self._live))
                code.line('return "there is no room for the tensors between launches";')
            self._live.append(key)
        code.line(*(f"mf_clear({self._data(key)}, {self._bytes(key)});" for key in turn.cleared))
        views = [self._described(self._data(key), self.module.tensors[key]) for key in turn.tensors]
        dims = self.request.items[launch].problem.kernel.dims
        if dims:  # `mf_length` reads them from the shape of one more tensor.
            views.append(self._described("NULL", Tensor([Dim(*each) for each in dims.items()], i64)))
        with code.when(self.module.launches[launch].when):
            code.line(f"const mf_tensor tensors{launch}[] = {{", *(f"    {view}," for view in views), "};")
            code.line(f"mf_barrier(mf_launch(&LAUNCH{launch}, tensors{launch}));")
        for key in turn.dropped:
            code.line(f"mf_release({self._name(key)});")
            self._live.remove(key)

    def _data(self, key: str) -> str:
        return f"{self._name(key)}.data" if key in self.parameters else self._name(key)

    def _bytes(self, key: str) -> str:
        tensor = self.module.tensors[key]
        return self.code.text(math.prod(tensor.sizes) * tensor.dtype.nbytes(1))

    def _head(self) -> str:
        return f"const char *{self.symbol}({', '.join(f'mf_tensor {self._name(key)}' for key in self.parameters)})"

    def _name(self, key: str) -> str:
        return self.code.name(key, "given" if key in self.parameters else "between")

    def _role(self, key: str) -> str:
        if key not in self.module.arguments:
            return "a result"
        return "written in place" if key in self.written else "read"


def _truth(value: bool) -> str:
    return str(value).lower()
