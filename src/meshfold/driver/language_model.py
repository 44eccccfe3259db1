"""`hf:` sources: a causal language model, planned for a batch, a prompt and a context, and generating with it."""

import hashlib
import io
import json
import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from meshfold.driver import saving
from meshfold.driver.compiled import Compiled
from meshfold.driver.model import ModelSource, module_of, new_graph
from meshfold.driver.planner import Planner
from meshfold.driver.running import Execute, Runner
from meshfold.driver.saving import Generation
from meshfold.driver.settings import PathLike
from meshfold.dtypes import Array, as_dtype, bf16, f16, f32
from meshfold.errors import Error, unknown
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.importers.hf_checkpoint import Checkpoint
from meshfold.frontends.graph.importers.hf_model import Exported, Sizes
from meshfold.ir.module import Launch, Module, Role
from meshfold.report.layers import describe_choices, describe_layers
from meshfold.report.words import aligned, amount, duration
from meshfold.search.cache import source_digest
from meshfold.search.module import PlannedModule
from meshfold.support.files import cache_folder, read_sealed, write_sealed
from meshfold.support.forking import cached_property

USUAL_PROMPT, USUAL_CONTEXT = 128, 512
_ARGUMENTS = ("batch", "prompt", "context", "dtype", "text")
_MOST = {"batch": 1 << 16, "prompt": 1 << 20, "context": 1 << 24}
_TEXT = "When the rain stopped, they walked down to the harbour and counted 14 boats, one more than the day before."
"""What storage types are judged on, unless the user gives a text."""
_MOST_JUDGED = 64
_MESSAGE = "meshfold-message"


class HuggingFaceModel(ModelSource):
    def __init__(self, location: str) -> None:
        self.checkpoint = Checkpoint(location)
        self.name = self.checkpoint.name
        self._exported: dict[Sizes, Exported] = {}

    def takes(self, keyword: str) -> bool:
        return keyword in _ARGUMENTS

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if args:
            raise Error(f"{self.name} takes its sizes by name: batch, prompt and context.")
        for name in kwargs.keys() - set(_ARGUMENTS):
            raise unknown(f"argument of {self.name}", name, _ARGUMENTS)
        for name, most in _MOST.items():
            size = kwargs.get(name, 1)
            if not isinstance(size, Integral) or not 1 <= int(size) <= most:
                raise Error(f"{name} is {size}. Give a whole number, 1 or more, and at most {most:,}.")
        context = kwargs.get("context", max(kwargs.get("prompt", 0), min(USUAL_CONTEXT, self.most_positions)))
        prompt = kwargs.get("prompt", min(USUAL_PROMPT, context))
        if prompt > context:
            raise Error(f"prompt is {prompt:,}, and would not fit a context of {context:,}. Raise context.")
        return {**kwargs, "batch": kwargs.get("batch", 1), "prompt": prompt, "context": context}

    @property
    def most_positions(self) -> float:
        return getattr(self.checkpoint.config.get_text_config(), "max_position_embeddings", None) or math.inf

    def to_graph(self, graph: Graph, arguments: Mapping[str, Any]) -> None:
        batch, prompt, context = (int(arguments[name]) for name in ("batch", "prompt", "context"))
        sizes = Sizes(batch, prompt, context, as_dtype(arguments["dtype"]))
        if sizes.dtype not in (f32, bf16, f16):
            raise Error(
                f"dtype is {sizes.dtype}, and a model computes in f32, bf16 or f16. For narrower types, use --storage."
            )
        if sizes not in self._exported:
            self._exported[sizes] = Exported(self.checkpoint, sizes)
        self._exported[sizes].to_graph(graph)

    def to_module(self, arguments: Mapping[str, Any], planner: Planner) -> Module:
        graph = new_graph(self.name, planner)
        self.to_graph(graph, {"dtype": f32 if planner.machine.is_native else bf16, **arguments})
        module = module_of(graph, planner)
        return replace(module, launches=[_named_by_weight(launch, module) for launch in module.launches])

    def planned(self, arguments: Mapping[str, Any], planner: Planner) -> PlannedModule:
        """Tracing takes far longer than loading the weights, so the whole is kept in the cache. It holds no weights."""
        settings, checkpoint, machine = planner.settings, self.checkpoint, planner.machine
        versions = source_digest(), torch.__version__, transformers.__version__
        model = checkpoint.location, checkpoint.has_weights, checkpoint.config.to_json_string()
        key = repr((versions, model, sorted(arguments.items()), settings, machine.fingerprint()))
        entry = cache_folder() / "models" / hashlib.sha256(key.encode()).hexdigest()
        uses_cache = not settings.no_cache and settings.plan is None
        if uses_cache and (stored := read_sealed(entry)):
            return _unpickled(stored, checkpoint)
        # A prompt's time is mostly that of reading the weights, so one plan serves all its lengths.
        planner = planner.by_chip()
        with planner.show(f"tracing {self.name}"):
            module = self.to_module(arguments, planner)
        planned = planner.plan_module(module, splits_ranges=False)
        if uses_cache:
            with suppress(Error):
                write_sealed(entry, _pickled(planned, checkpoint))
        return planned

    def compiled(self, planned: PlannedModule, arguments: Mapping[str, Any]) -> "LanguageModel":
        return LanguageModel(planned, int(arguments["context"]), self.checkpoint)

    def sample(self, planned: PlannedModule, weights: dict[str, Array], arguments: Mapping[str, Any]) -> list[Array]:
        """The logits after each token of the text."""
        ids = self.checkpoint.tokenizer(str(arguments.get("text", _TEXT))).input_ids
        steps = _Steps(planned, weights)
        tokens = enumerate(ids[: min(_MOST_JUDGED, arguments["context"])])
        return [np.stack([steps.decode(token, start)[1][0] for start, token in tokens])]


def _named_by_weight(launch: Launch, module: Module) -> Launch:
    """The operators of a trace have only numbers. A weight says which layer they are."""
    owned = (module.variables[name] for name in launch.bound.values())
    named = [each for each in owned if each.role in (Role.WEIGHT, Role.STATE) and each.source_name]
    largest = max(named, key=lambda each: each.tensor.size, default=None)
    name = largest.source_name.removeprefix("model.").removesuffix(".weight") if largest else launch.labels[0]
    return replace(launch, labels=(name, *launch.labels[1:]))


def _pickled(planned: PlannedModule, checkpoint: Checkpoint) -> bytes:
    """Equal layers share one kernel, which is then read back once."""
    pairs = zip(planned.module.launches, planned.launches, strict=True)
    launches = [replace(launch, kernel=each.written or launch.kernel) for launch, each in pairs]

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return checkpoint.tables if value is checkpoint else None

    Pickler(stream := io.BytesIO()).dump(replace(planned, module=replace(planned.module, launches=launches)))
    return stream.getvalue()


def _unpickled(stored: bytes, checkpoint: Checkpoint) -> PlannedModule:
    """Its weights are those of `checkpoint`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, tables: Any) -> Checkpoint:
            checkpoint.tables |= tables
            return checkpoint

    planned: PlannedModule = Unpickler(io.BytesIO(stored)).load()
    return planned


class Sampling(NamedTuple):
    temperature: float = 0.0
    """With 0, the likeliest token is always taken."""
    top_k: int = 0
    """With 0, any token may be drawn."""
    seed: int = 0


class _Steps:
    """The entries, for the first sequence of the batch. The others repeat it in caches of their own."""

    def __init__(self, planned: PlannedModule, weights: dict[str, Array], execute: Execute | None = None) -> None:
        planned.module.require_values("run")
        self.runners = {name: Runner(planned.entry(name), weights) for name in planned.module.entries}
        self.parameters, self.execute = planned.module.parameters, execute

    def prefill(self, ids: Sequence[int], start: int) -> int:
        inputs = {"prompt_ids": np.array([ids], np.int64), **self._filled(prompt_start=start, slot=0)}
        return int(self.runners["prefill"].run(inputs, self.execute, {"tokens": len(ids)})[0].item())

    def decode(self, token: int, start: int) -> list[Array]:
        return self.runners["decode"].run(self._filled(ids=token, starts=start), self.execute)

    def sample(self, logits: Array, temperature: float, top_k: int, seed: int) -> Array:
        inputs = self._filled(temperature=temperature, top_k=top_k or logits.shape[-1], seed=seed)
        return self.runners["sample"].run({"logits": logits, **inputs}, self.execute)[0]

    def _filled(self, **values: float) -> dict[str, Array]:
        tensors = {name: self.parameters[name] for name in values if name in self.parameters}
        return {name: np.full(tensor.shape, values[name], tensor.dtype.numpy) for name, tensor in tensors.items()}


class LanguageModel(Compiled):
    """Call it with a prompt's token ids, and it returns the new ones."""

    def __init__(self, planned: PlannedModule, context: int, origin: Checkpoint | Generation) -> None:
        """One that was loaded has only what was saved of its checkpoint."""
        super().__init__(planned)
        self._origin, self._context = origin, context
        self._batch, self._vocabulary = planned.module.parameters["logits"].shape
        self._prompt = planned.module.parameters["prompt_ids"].shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return LanguageModel, (self._planned, self._context, self._origin)

    def save(self, path: PathLike) -> None:
        saving.save(self._planned, Path(path), Generation(self._context, self._origin.last_tokens))

    def __call__(
        self, ids: Sequence[int], tokens: int = 32, temperature: float = 0.0, top_k: int = 0, seed: int = 0
    ) -> list[int]:
        return list(self._generate(ids, tokens, Sampling(temperature, top_k, seed)))

    def _generate(self, ids: Sequence[int], tokens: int, how: Sampling) -> Iterator[int]:
        """It ends early with a token that ends a text."""
        ids = np.asarray(ids).reshape(-1).tolist()
        check_request(len(ids), tokens, self._context, how)
        for token in (token for token in ids if not isinstance(token, int) or not 0 <= token < self._vocabulary):
            raise Error(f"the prompt has the token {token!r}, and the model's are 0 to {self._vocabulary - 1:,}.")
        steps, ends, random = self._steps, self._origin.last_tokens, np.random.default_rng(how.seed % 2**63)
        # Only a step of decoding can be sampled from, so that takes the prompt's last token.
        known, token = ids[: -1 if how.temperature else None], ids[-1]
        for start in range(0, len(known), self._prompt):
            likeliest = steps.prefill(known[start : start + self._prompt], start)
        for place in range(len(ids), len(ids) + tokens):
            if place == len(known):
                token = likeliest
            else:
                chosen, logits = steps.decode(token, place - 1)
                if how.temperature:
                    chosen = steps.sample(logits, how.temperature, how.top_k, int(random.integers(2**31)))
                token = int(chosen[0, 0])
            yield token
            if token in ends:
                return

    @cached_property
    def _steps(self) -> _Steps:
        return _Steps(self._planned, {})

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], execute: Execute) -> Any:
        """One call of each entry."""
        steps, count = _Steps(self._planned, {}, execute), min(self._prompt, self._context - 1) or 1
        token = steps.prefill(np.random.default_rng(0).integers(self._vocabulary, size=count).tolist(), 0)
        chosen, logits = steps.decode(token, min(count, self._context - 1))
        return chosen, logits, steps.sample(logits, 1.0, 0, 0)

    def _seconds(self, entry: str) -> float:
        return self._planned.entry(entry).timing.seconds

    def _figures(self) -> dict[str, Any]:
        times = {f"{entry}_seconds": self._seconds(entry) for entry in ("prefill", "decode", "sample")}
        return {**super()._figures(), **times, "device_bytes": self._planned.home_bytes()}

    def _describe(self) -> str:
        tables = [describe_layers(self._planned.entry(entry)) for entry in ("prefill", "decode")]
        decode, module, machine = self._seconds("decode"), self._planned.module, self._planned.machine
        weights, cache = (
            sum(x.dtype.nbytes(x.size) for x in module.having(role).values()) for role in (Role.WEIGHT, Role.STATE)
        )
        most = f"{amount(self._planned.home_bytes())} at most{' on each chip' if module.whole else ''}"
        sequences = f"each of {self._batch:,} sequences" if self._batch > 1 else "one sequence"
        rows = [
            ("prefill", f"{duration(self._seconds('prefill'))} for {self._prompt:,} tokens of one sequence"),
            (
                "decode",
                f"{duration(decode)} for a token of {sequences}, with the cache of {self._context:,} full",
            ),
            ("tokens/s", f"{1 / decode:,.1f} for each sequence, and {self._batch / decode:,.1f} in all"),
            ("sampling", f"{duration(self._seconds('sample'))} more for each token, unless it is greedy"),
            ("memory", f"{most}: weights {amount(weights)}, cache {amount(cache)}"),
            *describe_choices(self._planned.choices),
        ]
        return "\n\n".join(
            [*tables, "\n".join([f"{module.name} on {machine.name} ({self.timing.method})", *aligned(rows)])]
        )

    def _files_beside(self, backend: str) -> dict[str, str]:
        """What `generate.py` needs to know."""
        if backend != "metalium" or not isinstance(self._origin, Checkpoint):
            return {}
        from meshfold.backends.metalium import generator_source

        checkpoint, files, chat = self._origin, {"generate.py": generator_source()}, None
        if checkpoint.has_tokenizer and hasattr(tokenizer := checkpoint.tokenizer, "backend_tokenizer"):
            files["tokenizer.json"] = tokenizer.backend_tokenizer.to_str()
            chat = as_chat(checkpoint, _MESSAGE).split(_MESSAGE) if tokenizer.chat_template else None
        settings = {"context": self._context, "last_tokens": checkpoint.last_tokens, "chat": chat}
        return files | {"generation.json": json.dumps(settings, indent=2) + "\n"}


def as_chat(checkpoint: Checkpoint, message: str) -> str:
    """A user's turn, and the start of the answer."""
    if not checkpoint.tokenizer.chat_template:
        raise Error(f"{checkpoint.name} has no chat template. Leave out --chat.")
    turns = [{"role": "user", "content": message}]
    return str(checkpoint.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))


def check_request(prompt: int, tokens: int, context: float, how: Sampling) -> None:
    if not prompt or not isinstance(tokens, Integral) or tokens < 1:
        raise Error(f"the prompt has {prompt} tokens, and {tokens} more are asked for. Each must be 1 or more.")
    if prompt + tokens - 1 > context:  # The last token is never fed back.
        raise Error(
            f"a prompt of {prompt:,} tokens and {tokens:,} more would overfill the cache, which holds {context:,}. "
            "Raise context, or ask for fewer."
        )
    if not 0 <= how.temperature < math.inf or how.top_k < 0:
        raise Error(f"the temperature is {how.temperature} and top-k is {how.top_k}. Neither may be negative.")
