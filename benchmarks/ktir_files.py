"""Plans and runs IBM's public KTIR files, and executes the Dataflow IR that is emitted for them.

    python benchmarks/ktir_files.py FOLDER [--only NAME ...] [--targets spyre wormhole] [--mlir-opt PATH]

FOLDER holds, at any depth, the examples of torch-spyre/ktir-cpu, the inputs in the tests of
torch-spyre/dataflow-scheduler, or torch-spyre/spyre-kernels. Results are compared with `ktir_expected` and
`ktir_spyre_kernels`, at the tolerance that the reference interpreter derives. Cycles are simulated. A `.ktir` file that
has no reference is listed as such. `--only` takes a file's stem, or the name of a folder that holds it.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import ktir_expected
import ktir_spyre_kernels
import numpy as np

import meshfold as mf
from meshfold.backends.dfir.text import from_text, to_text
from meshfold.driver.running import execute as simulate
from meshfold.driver.sources import open_function
from meshfold.ir.interpreter import interpret
from meshfold.ir.verdict import judge

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.dfir import execute

SCALE = {"ffn_swiglu_4core": 1 / 8}
"""With standard normal inputs, its results overflow f16."""
LOOSE = 0.02


def case_of(path):
    """A file's arguments and its reference, or None."""
    by_path = (case for pattern, case in ktir_spyre_kernels.CASES.items() if path.absolute().match(pattern))
    return next(by_path, ktir_expected.CASES.get(path.stem))


def inputs_of(path, scalars):
    """Every tensor that the case does not give is filled, so that a store too many shows."""
    function, random = open_function(path).function, np.random.default_rng(0)
    given = {name: mf.Tensor(value, "f16") if isinstance(value, tuple) else value for name, value in scalars.items()}
    tensors, arrays = function.tensors_for(given), {}
    rows = min((value[0] for value in scalars.values() if isinstance(value, tuple)), default=1 << 30)
    for name, tensor in tensors.items():
        if isinstance(scalars.get(name), np.ndarray):
            values = scalars[name]
        elif tensor.dtype.is_float:
            values = random.standard_normal(tensor.shape, np.float32) * SCALE.get(path.stem, 1)
        else:
            values = random.integers(0, min(function.inputs(given)[name][1], rows), tensor.shape)
        arrays[name] = values.astype(tensor.dtype.numpy)
    return {name: value for name, value in scalars.items() if name not in arrays}, arrays


def verdict(arrays, expected, tolerances):
    for name, array in arrays.items():
        if name not in tolerances:
            if not np.array_equal(array, expected[name]):
                return f"WRONG: {name} changed"
        elif not (
            found := judge(
                array, expected[name], tolerances[name].reshape(array.shape), mf.Tensor((), array.dtype).dtype
            )
        ).ok:
            return f"WRONG: {name} is off by {found.max_error:.3g}, tolerance {found.tolerance:.3g}"
    largest = max(
        np.nanmedian(tolerances[name] / np.sqrt(np.nanmean(expected[name] ** 2.0) + 1e-30)) for name in tolerances
    )
    return "ok" if largest < LOOSE else f"ok, but the tolerance is {largest:.0%} of a typical value"


def check(path, target, options):
    if (case := case_of(path)) is None:
        return "no reference"
    scalars, reference = case
    scalars, arrays = inputs_of(path, scalars)
    expected = {name: array.astype(np.float64) if array.dtype.kind == "f" else array for name, array in arrays.items()}
    with np.errstate(all="ignore"):
        reference(expected)
    compiled, tolerances = mf.compile(path, target=target, **scalars, **arrays), {}

    def run(launch, tensors):
        for name, (_, tolerance) in interpret(launch.problem.kernel, tensors).items():
            tolerances[name] = np.maximum(tolerances.get(name, 0), tolerance.ravel())
        simulate(launch, tensors)

    compiled._run((), results := {name: array.copy() for name, array in arrays.items()}, run)
    line = f"{verdict(results, expected, tolerances)}, {compiled.timing.cycles:,} cycles"
    machine = compiled._launches[0].problem.machine
    if machine.header.signals != "ordered":
        return line
    with tempfile.TemporaryDirectory() as folder:
        try:
            files = compiled.emit("dfir", folder)
        except mf.Error as error:
            return f"{line}; DFIR refused: {str(error).splitlines()[0].split(': ', 1)[1]}"
        for file in files if options.mlir_opt else ():
            generic = to_text(from_text(file.read_text()), generic=True)
            command = [options.mlir_opt, "--allow-unregistered-dialect"]
            subprocess.run(command, input=generic, text=True, check=True, stdout=subprocess.DEVNULL)
        if max(array.size for array in arrays.values()) > options.largest:
            return f"{line}; DFIR emitted, too large to execute"
        execute(folder, machine, arrays, apart=True)
        return f"{line}; DFIR {verdict(arrays, expected, tolerances)}"


def files_in(folder, only):
    found = (path for path in folder.rglob("*.*") if path.suffix == ".ktir" or path.stem in ktir_expected.CASES)
    return sorted(path for path in found if not only or {path.stem, *path.parts}.intersection(only))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--targets", nargs="+", default=["spyre", "wormhole"])
    parser.add_argument("--mlir-opt", help="also give each emitted file's generic form to this program")
    parser.add_argument("--largest", type=int, default=10**7, help="elements of a tensor, to execute DFIR on")
    options = parser.parse_args()
    names = {path: str(path.relative_to(options.folder)) for path in files_in(options.folder, options.only)}
    width = max(map(len, names.values()), default=0)
    results = {target: [] for target in options.targets}
    for path, name in names.items():
        for target, lines in results.items():
            try:
                lines.append(check(path, target, options))
            except mf.Error as error:
                lines.append(f"refused: {error}")
            print(f"{name:<{width}} {Path(target).stem:<9} {lines[-1]}", flush=True)
    for target, lines in results.items():
        right = sum(line.startswith("ok") and "WRONG" not in line for line in lines)
        print(f"{target}: {right} of {len(lines)} files are right")
    sys.exit(not names or any("WRONG" in line for lines in results.values() for line in lines))


if __name__ == "__main__":
    main()
