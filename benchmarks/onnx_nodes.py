"""Runs ONNX's own node tests, for every operator that meshfold claims.

    python benchmarks/onnx_nodes.py [TARGET] [PART OF A NAME ...]

A test whose types meshfold lacks (f64, unsigned, strings, sequences) is left out. Where a result differs from
the test's, ONNX Runtime is asked too. Exits 1 if any agrees with neither.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from tables import detail

import meshfold as mf
from meshfold.frontends.graph.importers.onnx_operators import EXPANDED, OPERATORS

TYPES = {"float32", "float16", "bfloat16", "int8", "int32", "int64", "bool"}


def claimed_cases() -> list:
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    claimed = {*OPERATORS, *EXPANDED}
    single = (case for case in cases if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in claimed)
    return [
        case
        for case in single
        if all(
            getattr(as_array(x), "dtype", np.dtype(object)).name in TYPES for side in case.data_sets[0] for x in side
        )
    ]


def as_array(value: object) -> object:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outcome(case, folder: Path, **steering: object) -> str:
    inputs, expected = ([np.asarray(as_array(x)) for x in side] for side in case.data_sets[0])
    onnx.save(case.model, path := folder / f"{case.name}.onnx")
    try:
        results = mf.compile(path, *inputs, **steering)(*inputs)
    except mf.Error as error:
        return f"refused: {str(error).splitlines()[-1].strip()}"
    results = results if isinstance(results, tuple) else [results]
    if agree(case, results, expected):
        return "passed"
    return "as ONNX Runtime: not as the test" if agree(case, results, from_runtime(case, inputs)) else "WRONG"


def agree(case, results: list, expected: list) -> bool:
    """To the test's tolerance, which ONNX's own runner widens for bf16."""
    rtol = max(case.rtol, 2**-6) if any(x.dtype.name == "bfloat16" for x in expected) else case.rtol
    return len(results) == len(expected) and all(
        (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        and np.allclose(got.astype(float), wanted.astype(float), rtol, case.atol, equal_nan=True)
        for got, wanted in zip(results, expected, strict=True)
    )


def from_runtime(case, inputs: list) -> list:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString())
        return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
    except Exception as error:  # Its errors have no common base.
        detail(f"{case.name}: ONNX Runtime cannot run it: {str(error)[:80]}")
        return []


def main() -> None:
    target, *parts = sys.argv[1:] or ["cpu"]
    counts, operators = Counter(), set()
    with tempfile.TemporaryDirectory() as folder:
        for case in claimed_cases():
            if not parts or any(part in case.name for part in parts):
                result = outcome(case, Path(folder), target=target, tune=False)
                counts[result.partition(":")[0]] += 1
                operators.add(case.model.graph.node[0].op_type)
                if result != "passed":
                    detail(f"{case.name}: {result}")
    outcomes = ", ".join(f"{count} {result}" for result, count in counts.most_common())
    print(f"ONNX {onnx.__version__} has {counts.total()} such tests, of {len(operators)} operators.")
    print(f"On `{target}`: {outcomes}.")
    sys.exit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
