"""LLVM text to object code, and object code into this process."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from llvmlite import binding

from meshfold.errors import Error
from meshfold.support.forking import delays_forks


@cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def _target_machine(triple: str, model: str, features: str, is_linked: bool = False) -> Any:
    """Code that is loaded here, not linked, may land any distance from its constants."""
    _initialise()
    try:
        target = binding.Target.from_triple(triple)
    except RuntimeError:
        raise Error(f"LLVM knows no processor {triple}. Use a triple such as x86_64-unknown-linux-gnu.") from None
    if is_linked:
        return target.create_target_machine(model, features, reloc="pic", codemodel="small")
    return target.create_target_machine(model, features, reloc="static" if "x86" in triple else "default", jit=True)


_compiler = cache(_target_machine)


@delays_forks()
def optimised(text: str, triple: str, model: str, features: str, speed: int = 1) -> Any:
    """The code is already as tiled, unrolled and vectorised as it should be. At `speed` 1, LLVM only tidies it."""
    machine, module = _compiler(triple, model, features), binding.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=speed)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


@delays_forks()
def object_code(text: str, triple: str, model: str, features: str, speed: int = 1) -> bytes:
    code: bytes = _compiler(triple, model, features).emit_object(optimised(text, triple, model, features, speed))
    return code


@delays_forks()
def assembly(text: str, triple: str, model: str, features: str) -> str:
    listing: str = _compiler(triple, model, features, True).emit_assembly(optimised(text, triple, model, features))
    return listing


class Loaded:
    """Object code in memory, which stays there for as long as this lives."""

    @delays_forks()
    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        machine = _target_machine(binding.get_process_triple(), "", "")
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.addresses: dict[str, int] = {name: self._engine.get_function_address(name) for name in names}
