"""The `meshfold` command. This module loads nothing heavy; `cli.commands` does the work."""

import errno
import gc
import inspect
import json
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer
import typer.core

from meshfold import __version__
from meshfold.driver.settings import FLAGS
from meshfold.errors import Error

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE)


class _Commands(typer.core.TyperGroup):
    def invoke(self, context: Any) -> Any:
        """Typer would exit with 1 if the output is closed, and here that means wrong values."""
        try:
            return super().invoke(context)
        except BrokenPipeError as error:
            raise _as_refusal(error) or error from None


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Source = Annotated[
    str,
    typer.Argument(
        help="A library kernel's name, a KTIR, ONNX, StableHLO or .pt2 file, file.py:function, or hf:MODEL."
    ),
]
Target = Annotated[str, _option("-t", "--target", help="A preset's name, a machine file, or an IBM device file.")]
Inputs = Annotated[
    list[str] | None,
    _option(
        "-i", "--input", help="An argument: a=64x64:bf16, ids=8:i32:0..99, a=data.npy, eps=1e-5.", metavar="NAME=VALUE"
    ),
]
Dims = Annotated[
    list[str] | None,
    _option("--dim", help="A length that each call chooses, as in a=NAMEx64:bf16.", metavar="NAME=MAX"),
]
At = Annotated[list[str] | None, _option("--at", help="The length to time or run a --dim at.", metavar="NAME=LENGTH")]
SavePlan = Annotated[Path | None, _option("--save-plan", help="Write the plan as JSON.")]
OutDtype = Annotated[str | None, _option("--out-dtype", help="The type of a library kernel's result.")]
PrintIr = Annotated[str | None, _option("--print-ir", help="Print the IR after a stage, or 'all'.", metavar="STAGE")]
Report = Annotated[Path | None, _option("--report", help="Write a page that shows the plan.", metavar="FILE.html")]
Trace = Annotated[Path | None, _option("--trace", help="Write a timeline for Perfetto.", metavar="FILE.json")]
Json = Annotated[bool, _option("--json", help="Print one JSON object, and nothing else.")]
Seed = Annotated[int, _option("--seed", help="For random inputs, and the order in which engines run.")]
_WITHOUT_EFFECT = [
    dashes + name
    for name in ("allow-unregistered-dialect", "verify-each", "print-ir-after-all")
    for dashes in ("-", "--")
]


_FLAG_TYPES: dict[str, Any] = {"text": str, "path": Path, "switch": bool, "number": float}
_FLAG_TYPES |= dict.fromkeys(("keys", "layouts", "choices"), list[str])


def _steered(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags of these settings, or of all. It receives their values as its `**steering`."""

    def add_flags(command: Callable[..., None]) -> Callable[..., None]:
        *parameters, _ = inspect.signature(command).parameters.values()
        for name in names or FLAGS:
            flag = FLAGS[name]
            option = _option(flag.name, help=flag.help, metavar=flag.metavar)
            kind = _FLAG_TYPES[flag.kind] | None
            annotation = Annotated[kind, option]  # type: ignore[valid-type]
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
            command.__annotations__[name] = annotation
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return add_flags


def _version(wanted: bool) -> None:
    if wanted:
        print(f"meshfold {__version__}")
        raise typer.Exit


@app.callback()
def _meshfold(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Map tile kernels onto spatial dataflow accelerators."""


@app.command()
@_steered()
def plan(
    source: Source, target: Target, inputs: Inputs = None, save_plan: SavePlan = None,
    out_dtype: OutDtype = None, print_ir: PrintIr = None, as_json: Json = False, seed: Seed = 0,
    report: Report = None, trace: Trace = None, dims: Dims = None, at: At = None, **steering: Any,
) -> None:  # fmt: skip
    """Search for the best plan, simulate or measure its time, and describe it."""
    _carry_out("plan", locals())


@app.command()
@_steered()
def run(
    source: Source, target: Target, inputs: Inputs = None, save_plan: SavePlan = None,
    out_dtype: OutDtype = None, print_ir: PrintIr = None, as_json: Json = False, seed: Seed = 0,
    report: Report = None, trace: Trace = None, dims: Dims = None, at: At = None,
    save: Annotated[Path | None, _option("--save", help="Write the inputs and results to an .npz file.")] = None,
    **steering: Any,
) -> None:  # fmt: skip
    """Plan, then compute the values and check them."""
    _carry_out("run", locals())


@app.command()
@_steered()
def emit(
    source: Source, target: Target,
    to: Annotated[str, _option("--to", help="The back end: metalium, dfir, c, llvm, triton or mlir.")],
    output: Annotated[Path, _option("-o", "--output", help="The folder to write to.")],
    top: Annotated[int | None, _option("--top", help="Emit the best K plans: 1, or 3 in Triton.", metavar="K")] = None,
    inputs: Inputs = None, save_plan: SavePlan = None,
    out_dtype: OutDtype = None, print_ir: PrintIr = None, as_json: Json = False, seed: Seed = 0,
    report: Report = None, trace: Trace = None, dims: Dims = None, at: At = None, **steering: Any,
) -> None:  # fmt: skip
    """Plan, then write the program in a back end's language."""
    _carry_out("emit", locals())


@app.command()
@_steered("set", "no_cache", "fidelity", "accumulate", "exp", "storage", "max_error")
def generate(
    source: Annotated[str, typer.Argument(help="hf:MODEL, by its name on the Hugging Face hub or by its folder.")],
    target: Target,
    prompt: Annotated[str, _option("--prompt", help="The text to go on from.", metavar="TEXT")],
    tokens: Annotated[int, typer.Option("--tokens", help="The most tokens to add.", metavar="N")] = 32,
    chat: Annotated[bool, _option("--chat", help="Make the prompt a user's turn, by the model's template.")] = False,
    temperature: Annotated[float, _option("--temperature", help="Draw tokens at random. 0 takes the likeliest.")] = 0,
    top_k: Annotated[int, _option("--top-k", help="Draw only from the K likeliest.", metavar="K")] = 0,
    seed: Annotated[int, _option("--seed", help="For the tokens that are drawn.")] = 0,
    tune: Annotated[bool, _option("--tune", help="Try several plans of each kernel first.")] = False,
    inputs: Inputs = None, as_json: Json = False, **steering: Any,
) -> None:  # fmt: skip
    """Continue a text with a language model, on this computer or on a simulated machine."""
    flags = dict(locals())
    from meshfold.cli import generating

    generating.generate(generating.Flags(**flags))


@app.command()
def explore(
    sweep: Annotated[Path, typer.Argument(help="A sweep file: a machine, the fields to vary, and workloads.")],
    output: Annotated[Path, _option("-o", "--output", help="The folder to write to, and to resume from.")],
    workers: Annotated[int | None, _option("--workers", help="Local processes; one a CPU.", metavar="N")] = None,
    scheduler: Annotated[str | None, _option("--scheduler", help="Run on a Dask cluster.", metavar="ADDRESS")] = None,
) -> None:
    """Plan workloads on many machines, or search for the best within limits of area, power and cost."""
    from meshfold.explore.sweep import explore

    print(explore(sweep, output, workers, scheduler))


@app.command()
def calibrate(
    machine: Annotated[str, typer.Argument(help="A preset's name, or a machine file.")],
    tables: Annotated[list[Path], typer.Argument(help="CSV files of measured times.")],
    output: Annotated[Path | None, _option("-o", "--output", help="Write the fitted machine file here.")] = None,
    keep: Annotated[
        list[str] | None, _option("--keep", help="Do not fit the constants that match.", metavar="PATTERN")
    ] = None,
    predict: Annotated[bool, _option("--predict", help="Only print each row's simulated microseconds.")] = False,
) -> None:
    """Fit a machine's free constants to measurements, and score the fit on shapes left out of it."""
    from meshfold.calibration import command

    if predict and (output or keep):
        raise Error("--predict fits nothing, so it takes neither -o nor --keep.")
    if predict:
        command.predict(machine, tables)
    else:
        command.calibrate(machine, tables, output, keep or [])


@app.command()
def targets(name: Annotated[str | None, typer.Argument(help="Print this machine's file.")] = None) -> None:
    """List the preset machines, or print one's file."""
    from meshfold.machine.load import load_machine, machine_text, presets

    if name:
        print(machine_text(name), end="")
    for preset in [] if name else presets():
        print(f"{preset:<15} {load_machine(preset).header.description}")


@app.command()
@_steered("plan", "pin", "set")
def opt(
    source: Annotated[str, typer.Argument(help="A kernel's text, as `emit --to mlir` writes it, or - to read it in.")],
    passes: Annotated[list[str] | None, _option("-p", "--passes", help="What to run, in order.", metavar="A,B")] = None,
    target: Annotated[str | None, _option("-t", "--target", help="The machine, for the lowering's passes.")] = None,
    output: Annotated[Path | None, _option("-o", "--output", help="Write here instead of printing.")] = None,
    **steering: Any,
) -> None:  # fmt: skip
    """Run named passes on meshfold's own IR."""
    flags = dict(locals())
    from meshfold.cli.passes import Flags, optimise

    optimise(Flags(**flags))


def _llvm_option(name: str, help: str, metavar: str | None = None) -> Any:
    """LLVM's tools take one dash or two."""
    return _option(f"--{name}", f"-{name}", help=help, metavar=metavar)


@app.command("dataflow-scheduler")
@_steered("pin", "layout")
def dataflow_scheduler(
    source: Annotated[Path, typer.Argument(help="A KTIR file, or FILE:FUNCTION.")],
    emit: Annotated[bool, _llvm_option("kEmitDFIR", "Lower KTIR to Dataflow IR.")] = False,
    device: Annotated[str | None, _llvm_option("device", "By default, the one that the input names.", "FILE")] = None,
    folder: Annotated[Path | None, _llvm_option("split-dfir-output-dir", "By default, the input's.", "DIR")] = None,
    output: Annotated[str, _option("-o", help="Where to print the final IR.", metavar="FILE")] = "-",
    print_before: Annotated[bool, _llvm_option("mlir-print-ir-before-all", "Print the IR before each pass.")] = False,
    print_after: Annotated[bool, _llvm_option("mlir-print-ir-after-all", "Print the IR after each pass.")] = False,
    debug_only: Annotated[list[str] | None, _llvm_option("debug-only", "Show what a pass changes.", "PASS")] = None,
    inputs: Inputs = None,
    ignored: Annotated[bool, typer.Option(*_WITHOUT_EFFECT, hidden=True)] = False,
    **steering: Any,
) -> None:  # fmt: skip
    """Schedule KTIR as Dataflow IR, with the flags of IBM's driver."""
    flags = dict(locals())
    from meshfold.cli import scheduler

    scheduler.schedule(scheduler.Flags(**flags))


def _carry_out(command: str, flags: dict[str, Any]) -> None:
    from meshfold.cli import commands

    raise typer.Exit(getattr(commands, command)(commands.Flags(**flags)))


def main() -> None:
    gc.set_threshold(100_000)  # Importing and planning make many small objects, and almost no cycles.
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"  # A line of our source tells a user nothing.
    try:
        try:
            app(prog_name="meshfold")
        finally:
            sys.stdout.flush()
    except Exception as error:
        refusal = _as_refusal(error)
        if "--json" in sys.argv:
            _say(json.dumps({"error": str(refusal or error)}) + "\n", sys.stdout)
        fault = f"{traceback.format_exc()}This is a fault in meshfold, not in your input.\n"
        _say(f"error: {refusal}\n" if refusal else fault, sys.stderr)
        _say("", sys.stdout)
        sys.exit(2 if refusal else 3)


def _as_refusal(error: Exception) -> Error | None:
    """Running out of this computer's room is no fault of ours."""
    if isinstance(error, MemoryError):
        return Error("this computer ran out of memory. Use smaller tensors or a smaller machine.")
    if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
        return Error(f"cannot write {error.filename or 'the output'}: {error.strerror}.")
    return error if isinstance(error, Error) else None


def _say(text: str, stream: TextIO) -> None:
    """A stream that cannot be written is closed, or Python would try it again as it exits."""
    try:
        if not stream.closed:
            stream.write(text)
            stream.flush()
    except OSError:
        with suppress(OSError):
            stream.close()
