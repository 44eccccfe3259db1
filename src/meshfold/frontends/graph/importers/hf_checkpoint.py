"""A causal language model on the Hugging Face hub or in a folder: its configuration, weights and tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from meshfold.dtypes import Array
from meshfold.errors import Error
from meshfold.frontends.graph.importers.aten_tracing import first_line
from meshfold.frontends.launching import as_array
from meshfold.support.forking import cached_property

_MOST_IN_CONFIG = {"num_hidden_layers": 1024, "num_local_experts": 4096, "num_experts": 4096}
"""Tracing takes a time that grows with each."""


class Table(NamedTuple):
    """One result of a module that gives rotary embeddings, for every position."""

    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int
    positions: int


class Checkpoint:
    """Nothing but the configuration is read until it is needed."""

    def __init__(self, location: str) -> None:
        is_local = Path(location).expanduser().exists() or location.startswith((".", "/", "~"))
        self.location = str(Path(location).expanduser().resolve()) if is_local else location
        self.is_local, self.name = is_local, Path(self.location).name
        if not location or (is_local and not Path(self.location, "config.json").is_file()):
            raise Error(f"hf:{location}: expected a model's name on the hub, or a folder with a config.json.")
        self.tables: dict[str, Table] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("location", "is_local", "name", "tables")}

    @cached_property
    def config(self) -> Any:
        with self._reading("configuration"):
            config = transformers.AutoConfig.from_pretrained(self.location, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise Error(f"{self.name} is quantised for another runtime. Use its original weights, with --storage.")
        for key, most in _MOST_IN_CONFIG.items():
            count = getattr(config.get_text_config(), key, None)
            if isinstance(count, int) and not 0 <= count <= most:
                raise Error(f"the configuration of {self.name} has {key} = {count:,}. The limit is 0 to {most:,}.")
        return config

    @property
    def has_weights(self) -> bool:
        files = Path(self.location).iterdir() if self.is_local else ()
        return not self.is_local or any(file.suffix in (".safetensors", ".bin") for file in files)

    def blank(self, dtype: Any) -> Any:
        """On the meta device."""
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or self.config.is_encoder_decoder:
            raise Error(
                f"{self.name} is a {self.config.model_type}, which is no causal language model. Use mf.compile."
            )
        with torch.device("meta"), self._reading("configuration"):
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=dtype, trust_remote_code=False)
        return model.eval().requires_grad_(False)

    @cached_property
    def _model(self) -> Any:
        transformers.logging.disable_progress_bar()
        with self._reading("weights"):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.location, dtype="auto", trust_remote_code=False, output_loading_info=True
            )
        if missing := report["missing_keys"]:
            raise Error(f"the weights of {self.name} lack {min(missing)}. Download or save the model again.")
        return model

    def __call__(self, name: str) -> Array:
        """A parameter, a buffer, or one of the `tables`."""
        table = self.tables.get(name)
        if table is None:
            module, _, attribute = name.rpartition(".")
            return as_array(getattr(self._model.get_submodule(module), attribute))
        rotary, positions = self._model.get_submodule(table.module), torch.arange(table.positions)[None]
        with torch.no_grad():
            return as_array(rotary(torch.zeros(1), positions, *table.args, **table.kwargs)[table.result][0])

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise Error(f"{self.location} has no tokenizer. Save one there, with its save_pretrained.")
        with self._reading("tokenizer"):
            return transformers.AutoTokenizer.from_pretrained(self.location, trust_remote_code=False)

    @property
    def has_tokenizer(self) -> bool:
        files = Path(self.location).iterdir() if self.is_local else ()
        return not self.is_local or any(file.name.startswith(("tokenizer", "vocab")) for file in files)

    @property
    def last_tokens(self) -> list[int]:
        """Those that end a text."""
        ends = self._model.generation_config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub, its files and each model's code have errors of their own.
            reason = first_line(error)
            if "trust_remote_code" in str(error):
                raise Error(
                    f"{self.name} needs code of its own, which meshfold never runs. Use a model that transformers has."
                ) from None
            remedy = "Check its files" if self.is_local else "Check its name, and that the hub can be reached"
            raise Error(f"cannot read the {what} of {self.location}: {reason}. {remedy}.") from None
