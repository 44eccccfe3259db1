"""The entry point, which checks its tensors and makes each launch in turn, and a `main` that calls it."""

from meshfold.backends.c import scalars
from meshfold.backends.code import CCode
from meshfold.backends.coverage import needs_zeros
from meshfold.backends.names import identifiers, literal, plain
from meshfold.backends.request import Request
from meshfold.dtypes import Tensor
from meshfold.errors import Error


class Entry:
    """It takes the source's tensor arguments, then one for each tensor that the source makes and returns."""

    def __init__(self, request: Request) -> None:
        self.request, self.wiring = request, request.wiring()
        self.symbol = f"meshfold_{identifiers([request.name])[request.name]}"
        self.code = CCode()
        wiring = self.wiring
        results = {view.name: Tensor(view.shape, wiring.tensors[view.name].dtype) for view in wiring.results}
        self.parameters = {key: value for key, value in wiring.arguments.items() if isinstance(value, Tensor)}
        self.parameters |= {key: tensor for key, tensor in results.items() if key not in self.parameters}
        self.temporaries = {key: tensor for key, tensor in wiring.temporaries.items() if key not in results}
        self.written = {
            bound[name]
            for item, bound in zip(request.items, wiring.launches, strict=True)
            for name in item.problem.kernel.outputs
        }
        for key, tensor in wiring.tensors.items():
            if tensor.dtype not in scalars.ELEMENTS:
                raise Error(f"{key} is {tensor.dtype}, which the C back end lacks. Use bf16 or fp8.")

    def program_symbol(self, launch: int, rank: int) -> str:
        return f"{self.symbol}_launch{launch}_plan{rank}"

    def header(self) -> str:
        notes = [f"{self._name(key)}: {tensor}, {self._role(key)}" for key, tensor in self.parameters.items()]
        notes += [
            f"planned with {key} = {literal(value)}"
            for key, value in self.wiring.arguments.items()
            if key not in self.parameters
        ]
        lines = [
            *(f"#ifndef {self.symbol}_h", f"#define {self.symbol}_h", "", '#include "meshfold_runtime.h"', ""),
            "// Written by meshfold. Returns NULL, or says why it did nothing. The tensors must not overlap.",
            *(f"//   {plain(note)}." for note in notes),
            *(f"{self._head()};", "", "#endif"),
        ]
        return "\n".join(lines) + "\n"

    def source(self) -> str:
        code = self.code
        for key, tensor in self.parameters.items():
            refusal = plain(f"{key} must be {tensor}, as it was planned")
            planned = f"(mf_tensor){_described('NULL', tensor)}"
            code.line(f'if (!mf_matches({self._name(key)}, {planned})) return "{refusal}";')
        for key, tensor in self.temporaries.items():
            data = f"mf_allocate({tensor.dtype.nbytes(tensor.size)})"
            code.line(f"const mf_tensor {self._name(key)} = {_described(data, tensor)};")
        if self.temporaries:
            allocated = [f"{self._name(key)}.data" for key in self.temporaries]
            code.line(f"const bool fits = {' && '.join(allocated)};")
            with code.block("if (fits)"):
                self._launches()
            code.line(*(f"mf_release({data});" for data in allocated))
            code.line('return fits ? NULL : "there is no room for the tensors between launches";')
        else:
            self._launches()
            code.line("return NULL;")
        lines = ["// Written by meshfold.", '#include "entry.h"', ""]
        for launch, item in enumerate(self.request.items):
            plans = [self.program_symbol(launch, rank) for rank in range(1, len(item.versions) + 1)]
            lines.append(f"extern const mf_program {', '.join(plans)};")
            lines += [f"#ifndef LAUNCH{launch}", f"#define LAUNCH{launch} {plans[0]}", "#endif", ""]
        return "\n".join([*lines, f"{self._head()} {{", *code.lines, "}"]) + "\n"

    def main(self) -> str:
        rows = [
            f"        {{{_described('NULL', tensor)}, "
            f"{_truth(key in self.wiring.arguments)}, {_truth(key in self.written)}}},"
            for key, tensor in self.parameters.items()
        ]
        passed = ", ".join(f"given[{number}].tensor" for number in range(len(rows)))
        lines = ["", "int main(void) {", "    parameter given[] = {", *rows, "    };"]
        lines += [f"    read_arguments(given, {len(rows)});", f"    check({self.symbol}({passed}));"]
        return "\n".join([*lines, f"    write_results(given, {len(rows)});", "}"]) + "\n"

    def _launches(self) -> None:
        for key in needs_zeros(self.request, self.wiring):
            self.code.line(f"mf_clear({self._name(key)}.data, mf_bytes_of({self._name(key)}));")
        for launch, (item, bound) in enumerate(zip(self.request.items, self.wiring.launches, strict=True)):
            tensors = item.problem.kernel.tensors
            views = [_described(f"{self._name(bound[name])}.data", tensor) for name, tensor in tensors.items()]
            self.code.line(f"const mf_tensor tensors{launch}[] = {{", *(f"    {view}," for view in views), "};")
            self.code.line(f"mf_barrier(mf_launch(&LAUNCH{launch}, tensors{launch}));")

    def _head(self) -> str:
        return f"const char *{self.symbol}({', '.join(f'mf_tensor {self._name(key)}' for key in self.parameters)})"

    def _name(self, key: str) -> str:
        return self.code.name(key, "given" if key in self.parameters else "between")

    def _role(self, key: str) -> str:
        return "a result" if key not in self.wiring.arguments else "written in place" if key in self.written else "read"


def _described(data: str, tensor: Tensor) -> str:
    shape = f"(const int64_t[]){{{', '.join(map(str, tensor.shape))}}}" if tensor.shape else "NULL"
    return f"{{{data}, {scalars.tag(tensor.dtype)}, {len(tensor.shape)}, {shape}}}"


def _truth(value: bool) -> str:
    return str(value).lower()
