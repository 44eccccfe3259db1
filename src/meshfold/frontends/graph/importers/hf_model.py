"""A causal language model as a graph of three entries, which share its weights and its cache.

    prefill(prompt_ids, prompt_start, slot)      =>      the next token of one sequence, and its logits
    decode(ids, starts)                          =>      the same of every sequence, each at its own length
    sample(logits, temperature, top_k, seed)     =>      a token of every sequence, drawn at random

The layers are transformers' own. Only what lies around them is ours: a cache with a length for each sequence, the
positions for the model's own masks, and tables for its rotary embeddings, whose angles need more bits than units have.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from meshfold.dtypes import Array, DType, Tensor, f32, i32, i64
from meshfold.errors import Error
from meshfold.frontends.graph import sampling
from meshfold.frontends.graph.graph import Graph, Unsupported
from meshfold.frontends.graph.importers.aten_export import export, import_program, inputs_of
from meshfold.frontends.graph.importers.aten_graph import weight_node
from meshfold.frontends.graph.importers.aten_tracing import Untraceable, first_line
from meshfold.frontends.graph.importers.hf_checkpoint import Checkpoint, Table
from meshfold.frontends.graph.nodes import Node
from meshfold.ir.lengths import Dim
from meshfold.support.forking import cached_property

_ATTENTIONS = {"full_attention", "sliding_attention", "chunked_attention"}
_LEAST_MAXIMUM = 3
"""A length is traced at 2 or more, and below its maximum."""
_REMEDY = "torch.compile(model, backend='meshfold') can run its own generate."


class Sizes(NamedTuple):
    batch: int
    prompt: int
    """The most tokens of one call of `prefill`. A longer prompt takes several."""
    context: int
    dtype: DType


class Exported:
    """One trace, for any batch and any number of tokens."""

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        self.checkpoint, self.sizes = checkpoint, sizes
        step = _Step(checkpoint, sizes)
        self.caches = {
            f"cache.{layer}.{kind}": Tensor((sizes.batch, shape[1], sizes.context, shape[3]), sizes.dtype)
            for layer, shapes in step.cache_shapes().items()
            for kind, shape in zip(("keys", "values"), shapes, strict=True)
        }
        rows = Dim("rows", max(sizes.batch, _LEAST_MAXIMUM)) if sizes.batch > 1 else 1
        ids = Tensor((rows, Dim("tokens", max(sizes.prompt, _LEAST_MAXIMUM))), i64)
        starts, slots = Tensor((rows,), i64), Tensor((rows,), i64)
        self.program = export(step, checkpoint.name, (ids, starts, slots, *self.caches.values()), {}, "meta", _REMEDY)
        members = *step.named_parameters(remove_duplicate=False), *step.named_buffers(remove_duplicate=False)
        self.owned = {name for name, _ in members}
        """What the checkpoint has values for."""

    def to_graph(self, graph: Graph) -> None:
        (batch, prompt, _, _), has_weights = self.sizes, self.checkpoint.has_weights
        graph.weights = self.checkpoint if has_weights else None
        state = [graph.owned(name, x.shape, x.dtype, _Zeros(x)) for name, x in self.caches.items()]
        ids = graph.input("prompt_ids", (1, Dim("tokens", prompt) if prompt > 1 else 1), i64)
        start = graph.input("prompt_start", (1,), i64)
        self._add_step(graph, ids, start, graph.input("slot", (1,), i64) if batch > 1 else graph.arange(1), state)
        graph.end_entry("prefill")
        ids, starts = graph.input("ids", (batch, 1), i64), graph.input("starts", (batch,), i64)
        logits = self._add_step(graph, ids, starts, graph.arange(batch), state)
        graph.end_entry("decode")
        graph.label = "sample"
        logits = graph.input("logits", logits.shape, logits.dtype)
        temperature, top_k = graph.input("temperature", (batch, 1), f32), graph.input("top_k", (batch, 1), f32)
        seed = graph.input("seed", (batch, 1), i32)
        graph.outputs.append(sampling.drawn(graph, logits, temperature, top_k, seed))
        graph.end_entry("sample")

    def _add_step(self, graph: Graph, ids: Node, starts: Node, slots: Node, state: Sequence[Node]) -> Node:
        nodes = dict(zip((each.name for each in inputs_of(self.program)), (ids, starts, slots, *state), strict=True))

        def as_owned(name: str, tensor: Any, is_changed: bool) -> Node:
            if is_changed:
                raise Unsupported(f"it changes {name}")
            if tensor.is_meta and name not in self.owned:
                raise Unsupported("it makes a tensor of constants as it runs")
            return weight_node(graph, name.removeprefix("model."), tensor)

        try:
            shapes = {name: Tensor(node.shape, node.dtype) for name, node in nodes.items()}
            logits, *caches = import_program(self.program, graph, shapes, lambda name, _: nodes[name], as_owned)
        except (Unsupported, Untraceable) as reason:
            raise Error(f"{self.checkpoint.name} cannot be compiled whole: {reason}. {_REMEDY}") from None
        graph.updates |= dict(zip(state, caches, strict=True))
        graph.label = "next token"
        graph.outputs += [sampling.greedy(graph, logits), logits]
        assert isinstance(logits, Node)
        return logits


@dataclass(frozen=True, eq=False)
class _Zeros:
    """Reads a cache. It is made when it is first needed, and is the same array ever after."""

    tensor: Tensor

    def __call__(self) -> Array:
        return self._lasting

    @cached_property
    def _lasting(self) -> Array:
        return np.zeros(self.tensor.shape, self.tensor.dtype.numpy)


class _Step(torch.nn.Module):  # type: ignore[misc]
    """Some tokens of some sequences. It returns the last one's logits, and the caches with all of them written."""

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__()
        self.model = model = checkpoint.blank(getattr(torch, sizes.dtype.numpy_name))
        self.title, self.context, config = checkpoint.name, sizes.context, model.config.get_text_config()
        self.parameters_taken = inspect.signature(model.forward).parameters.keys()
        if "position_ids" not in self.parameters_taken or set(getattr(config, "layer_types", None) or ()) - _ATTENTIONS:
            raise self._lacks_a_plain_cache()
        if getattr(model, "_can_set_experts_implementation", bool)():
            model.set_experts_implementation("batched_mm")  # The others loop over data, or sort.
        rotary = [name for name, x in model.named_modules() if any(key.endswith("inv_freq") for key in x._buffers)]
        for name in rotary:
            model.set_submodule(name, _Tabulated(name, model.get_submodule(name), checkpoint, sizes.context))
        most = getattr(config, "max_position_embeddings", None)
        if most and sizes.context > most and not rotary:
            raise Error(f"context is {sizes.context:,}, and {self.title} has only {most:,} positions. Lower it.")
        self.cached_layers: list[int] = []
        """Their numbers, once `cache_shapes` has found them."""

    def cache_shapes(self) -> dict[int, list[Any]]:
        """For each layer that has a cache, by a trial on the meta device."""
        ids = torch.zeros((1, 2), dtype=torch.long, device="meta")
        starts = torch.zeros(1, dtype=torch.long, device="meta")
        try:
            layers = self._run(ids, starts, starts, {})[1]
        except (RuntimeError, AttributeError, TypeError, ValueError, NotImplementedError) as error:
            reason = first_line(error)
            raise Error(f"{self.title} cannot be traced without its weights: {reason}. {_REMEDY}") from error
        if not layers:
            raise self._lacks_a_plain_cache()
        self.cached_layers = list(layers)
        return {number: [layer.keys.shape, layer.values.shape] for number, layer in layers.items()}

    def forward(self, ids: Any, starts: Any, slots: Any, *caches: Any) -> tuple[Any, ...]:
        keys_and_values = zip(caches[::2], caches[1::2], strict=True)
        logits, layers = self._run(ids, starts, slots, dict(zip(self.cached_layers, keys_and_values, strict=True)))
        return logits, *(cache for layer in layers.values() for cache in (layer.keys, layer.values))

    def _run(self, ids: Any, starts: Any, slots: Any, caches: dict[int, tuple[Any, Any]]) -> tuple[Any, dict[int, Any]]:
        positions = starts[:, None] + torch.arange(ids.shape[1], device=ids.device)
        count = self.model.config.get_text_config().num_hidden_layers
        layers = [_Layer(*caches.get(number, (None, None)), slots, positions, self.context) for number in range(count)]
        options = {"cache" if "cache" in self.parameters_taken else "past_key_values": Cache(layers=layers)}
        options |= {"logits_to_keep": 1} if "logits_to_keep" in self.parameters_taken else {}
        with _masks_for(positions, self.context):
            logits = self.model(input_ids=ids, position_ids=positions, use_cache=True, **options).logits
        return logits[:, -1], {number: layer for number, layer in enumerate(layers) if layer.keys is not None}

    def _lacks_a_plain_cache(self) -> Error:
        return Error(
            f"{self.title} does not take positions, or does not keep its past as plain keys and values. {_REMEDY}"
        )


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """One layer's cache for all the sequences, of which a step has those in `slots`."""

    is_sliding = False

    def __init__(self, keys: Any, values: Any, slots: Any, positions: Any, context: int) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.slots, self.positions, self.context = slots, positions, context

    def lazy_initialization(self, keys: Any, values: Any) -> None:
        self.keys, self.values = (x.new_zeros(*x.shape[:2], self.context, x.shape[3]) for x in (keys, values))

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        if self.keys is None:
            self.lazy_initialization(keys, values)
        heads = torch.arange(keys.shape[1], device=keys.device)
        places = self.slots[:, None, None], heads[:, None], self.positions[:, None]
        self.keys, self.values = self.keys.index_put(places, keys), self.values.index_put(places, values)
        return self.keys.index_select(0, self.slots), self.values.index_select(0, self.slots)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.context, 0

    def get_seq_length(self) -> Any:
        return self.positions[0, 0]

    def get_max_length(self) -> int:
        return self.context

    get_max_cache_shape = get_max_length


@contextmanager
def _masks_for(positions: Any, context: int) -> Iterator[None]:
    """transformers' own masks take all the sequences to be equally long. Its functions of positions do not."""

    def truths(mask_function: Any, **_: Any) -> Any:
        sequences, keys = (torch.arange(count, device=positions.device) for count in (positions.shape[0], context))
        mask = mask_function(sequences[:, None, None, None], keys[:1], positions[:, None, :, None], keys)
        return mask.expand(positions.shape[0], 1, positions.shape[1], context)

    def addends(dtype: Any, **settings: Any) -> Any:
        is_kept = truths(**settings)
        return torch.where(is_kept, torch.zeros((), dtype=dtype, device=positions.device), torch.finfo(dtype).min)

    ALL_MASK_ATTENTION_FUNCTIONS.update(sdpa=truths, eager=addends)
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"], ALL_MASK_ATTENTION_FUNCTIONS["eager"]


class _Tabulated(torch.nn.Module):  # type: ignore[misc]
    """Stands for a module that gives rotary embeddings. Its first call with any further arguments adds their tables."""

    def __init__(self, name: str, rotary: Any, checkpoint: Checkpoint, context: int) -> None:
        super().__init__()
        self.name, self.checkpoint, self.context = name, checkpoint, context
        self.original = (rotary,)  # In a tuple it is no submodule, so its buffers are not exported.
        self.tables: dict[str, list[str]] = {}
        scaling = str(getattr(rotary, "rope_type", ""))
        most = getattr(rotary, "original_max_seq_len", context)
        if "longrope" in scaling:
            most = rotary.config.rope_parameters.get("original_max_position_embeddings", most)
        if ("dynamic" in scaling or "longrope" in scaling) and context > most:
            raise Error(
                f"past {most:,} positions, {checkpoint.name} changes its rotary embeddings as it goes. Lower context."
            )

    def forward(self, x: Any, position_ids: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        key = repr((args, kwargs))
        if key not in self.tables:
            self.tables[key] = []
            for number, table in enumerate(self._blank_tables(x, args, kwargs)):
                own = f"table{len(self._buffers)}"
                self.tables[key].append(own)
                self.register_buffer(own, table[0])
                self.checkpoint.tables[f"{self.name}.{own}"] = Table(self.name, args, kwargs, number, self.context)
        return tuple(torch.nn.functional.embedding(position_ids, self.get_buffer(own)) for own in self.tables[key])

    def _blank_tables(self, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        (rotary,) = self.original
        # Without its decorators, which look at the positions' values.
        forward = inspect.unwrap(type(rotary).forward)
        tables = forward(rotary, x, torch.arange(self.context, device="meta")[None], *args, **kwargs)
        if not isinstance(tables, tuple) or any(table.shape[:-1] != (1, self.context) for table in tables):
            raise Error(f"the rotary embeddings of {self.checkpoint.name} are no plain tables. {_REMEDY}")
        return tables
