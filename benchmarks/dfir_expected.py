"""Parses the Dataflow IR that IBM's own tests expect, with meshfold's definitions of those dialects.

    python benchmarks/dfir_expected.py FOLDER

FOLDER holds tests of torch-spyre/dataflow-scheduler. Their `CHECK` lines skip lines and hide operands, so each
operation of the five dialects is parsed alone, printed, and parsed again. One of which a line shows only a part is
counted, and not parsed.
"""

import re
import sys
from pathlib import Path

from meshfold.backends.dfir.dialects import DIALECTS
from meshfold.backends.dfir.text import from_text, to_text

OPERATION = re.compile(rf"\b(?:{'|'.join(dialect.name for dialect in DIALECTS)})\.\w+")
VALUE = r"%\w+"


def expected_lines(text):
    """Without FileCheck's syntax. A hidden value gets a name."""
    for line in re.findall(r"^\s*// *(?:CHECK|GLOBAL|IMPL)(?!-NOT)[-A-Z]*:(.*)", text, re.MULTILINE):
        line = re.sub(r"([%#])\[\[\$?(\w+)(?::.*?)?\]\]", r"\1\2", line.replace(r"{{\[}}", "["))
        yield (
            re.sub(r"iter_arg : \S+ -> \(\{\{.*?\}\}\)", "iter_arg : %own -> (%hidden)", line)
            .replace("%{{.*}}", "%hidden")
            .strip()
        )


def whole_operation(lines):
    """The first of `lines`, with what continues it. None if it is incomplete."""
    first = lines[0]
    if "composite_load_and_store" in first:
        ending = next((line for line in lines[3:6] if line.startswith("} : ")), None)
        ranks = [len(index.split(",")) for index in re.findall(r"\[(.*?)\]", first)]
        ending = ending or "} : " + ", ".join(f"memref<{'?x' * rank}f16>" for rank in ranks)
        return " ".join([*lines[:3], "{ agen.yield", ending]).replace("load_iv(%hidden", "load_iv(%own")
    if "program_unit" in first:
        return first.replace("iter_arg : %hidden", "iter_arg : %own") + "}" if first.endswith("{") else None
    return first if re.search(r": ?[a-z]", first) and "{{" not in first else None


def in_function(operation):
    """Each operand becomes an argument, of the type that the operation gives it."""
    body = operation.partition(" = ")[2] if re.match(rf"{VALUE} = ", operation) else operation
    operands = list(dict.fromkeys(re.findall(VALUE, re.sub(rf"(iter_arg : |load_iv\(){VALUE}", "", body))))
    types = re.findall(r"(?:memref|vector)<(?:[^<>]|<[^<>]*>)*>", body.rpartition(" : ")[2])
    views = re.findall(rf"({VALUE})\[", body)
    vectors = [name for name in operands if name not in views]
    if "vectorchain." not in body:
        vectors = {"dataflow.send": vectors[1:2], "agen.vector_store": vectors[:1]}.get(body.split()[0], [])
    kinds = dict(zip(views, (kind for kind in types if kind.startswith("memref")), strict=False))
    kinds |= dict(zip(vectors, (kind for kind in types if kind.startswith("vector")), strict=False))
    arguments = ", ".join(f"{name}: {kinds.get(name, 'index')}" for name in operands)
    return f"func.func @f({arguments}) {{\n{body}\nfunc.return\n}}"


def main():
    totals = [0, 0]
    for path in sorted(Path(sys.argv[1]).glob("*.mlir")):
        lines = list(expected_lines(path.read_text()))
        aliases = "".join(f"{line}\n" for line in lines if line.startswith("#"))
        starts = [n for n, line in enumerate(lines) if OPERATION.search(line) and line != "agen.yield"]
        operations = list(filter(None, (whole_operation(lines[n:]) for n in starts)))
        for operation in operations:
            module = from_text(aliases + in_function(operation), str(path))
            assert from_text(to_text(module)).is_structurally_equivalent(module), operation
        print(f"{path.name:<45} {len(operations):>3} parsed, {len(starts) - len(operations)} incomplete")
        totals = [totals[0] + len(operations), totals[1] + len(starts) - len(operations)]
    print(f"{'in all':<45} {totals[0]:>3} parsed, {totals[1]} incomplete")


if __name__ == "__main__":
    main()
