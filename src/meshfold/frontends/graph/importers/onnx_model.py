"""Reads an ONNX file into a graph, for inputs of given shapes."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from meshfold.dtypes import Array, DType, Tensor, i8
from meshfold.errors import Error, unknown
from meshfold.frontends.graph.folding import value_of
from meshfold.frontends.graph.graph import Graph, Unsupported
from meshfold.frontends.graph.importers.onnx_call import Operator, element_type
from meshfold.frontends.graph.importers.onnx_operators import CONTRIBUTED, EXPANDED, OPERATORS
from meshfold.frontends.graph.indexing import sizes_in
from meshfold.frontends.graph.nodes import Constant, Node
from meshfold.frontends.launching import as_array, describe, is_tensor
from meshfold.ir.lengths import Length

_STANDARD = ("", "ai.onnx")
_CONTRIBUTED = "com.microsoft"
NEWEST_OPSET = 29
"""Whose operators' meanings we know. A newer one may change any of them."""
_HANDLERS = OPERATORS | CONTRIBUTED
_FOUR_BITS = {"int4": range(-8, 8), "uint4": range(16)}


def load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except OSError as error:
        raise Error(f"cannot read {error.filename or path}: {error.strerror or error}.") from None
    except (DecodeError, onnx.checker.ValidationError, ValueError, TypeError) as error:
        raise Error(f"{path}: this is not a sound ONNX model: {error}") from None
    if not model.graph.output:
        raise Error(f"{path}: this ONNX model has no outputs.")
    return model


def inputs_of(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [each for each in model.graph.input if each.name not in weights]


def declare(model: onnx.ModelProto, given: Mapping[str, Any], place: str) -> dict[str, Tensor]:
    """Each input's shape and type, from the tensors and the sizes of symbolic dimensions that are given."""
    inputs = {each.name: each.type.tensor_type for each in inputs_of(model)}
    symbols = {dim.dim_param for kind in inputs.values() for dim in kind.shape.dim if dim.dim_param}
    for name in given:
        if name not in inputs and name not in symbols:
            raise unknown("input or dimension", name, [*inputs, *sorted(symbols)], place)
    sizes = {name: value for name, value in given.items() if name not in inputs}
    for name, size in sizes.items():
        if not isinstance(size, Length) and (not isinstance(size, int) or size < 1):
            raise Error(f"{place}: the dimension {name} is {size}. Give a whole number, 1 or more.")
    found = {}
    # The inputs that are given come first, as their shapes say what the others' symbols are.
    for name in sorted(inputs, key=lambda name: name not in given):
        dims, dtype = inputs[name].shape.dim, _element(inputs[name].elem_type, f"{place}: {name}")
        wanted = [dim.dim_value if dim.HasField("dim_value") else _size_named(dim.dim_param, sizes) for dim in dims]
        shown = f"{'x'.join(map(str, wanted))}:{dtype}"
        if name not in given:
            if any(isinstance(size, str) for size in wanted):
                raise Error(f"{place}: {name} is {shown}. Give its shape with -i {name}=..., or each size by its name.")
            found[name] = Tensor(wanted, dtype)
            continue
        tensor = describe(given[name] if is_tensor(given[name]) else np.asarray(given[name], dtype.numpy))
        agree = (size == other or isinstance(size, str) for size, other in zip(wanted, tensor.sizes, strict=False))
        if inputs[name].HasField("shape") and (len(wanted) != len(tensor.shape) or not all(agree)):
            raise Error(f"{place}: {name} is {tensor}, but the model takes {shown}.")
        if tensor.dtype is not dtype:
            raise Error(f"{place}: {name} is {tensor}, but the model takes {dtype}. Convert it.")
        sizes |= {dim.dim_param: size for dim, size in zip(dims, tensor.sizes, strict=False) if dim.dim_param}
        found[name] = tensor
    return {name: found[name] for name in inputs}


def _size_named(name: str, sizes: Mapping[str, Any]) -> Any:
    """Exporters name some dimensions as sums of others. One that is not known stays its name."""
    terms = [term.strip() for term in name.split("+")]
    if name in sizes or not all(term in sizes or term.isdecimal() for term in terms):
        return sizes.get(name, name or "?")
    return sum(sizes[term] if term in sizes else int(term) for term in terms)


def _weight(graph: Graph, tensor: onnx.TensorProto) -> Node:
    """Integers of 4 bits become bytes, and are packed again where they are widened."""
    values = _array(tensor)
    codes = _FOUR_BITS.get(values.dtype.name)
    if codes is None:
        return graph.named(tensor.name, graph.constant(values))
    # It is a node of its own, as an equal constant of 8 bits has another range.
    node = Constant(values.shape, i8, (), values.astype(np.int8))
    graph.labels[node] = graph.label
    graph.origins.code_ranges[node] = codes
    return graph.named(tensor.name, node)


def _array(tensor: onnx.TensorProto) -> Array:
    try:
        return np.asarray(numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"the tensor '{tensor.name}' is damaged: {error}") from None


def _element(number: int, place: str) -> DType:
    try:
        return element_type(number)
    except Unsupported:
        types = "f32, f16, bf16, i8, u8, i32, i64 or bool"
        raise Error(f"{place} is not a tensor of {types}, so it is not supported.") from None


def to_graph(model: onnx.ModelProto, graph: Graph, declared: Mapping[str, Tensor], given: Mapping[str, Any]) -> None:
    """Raises Error with all the nodes that are not supported."""
    opset = max((each.version for each in model.opset_import if each.domain in _STANDARD), default=1)
    if opset > NEWEST_OPSET:
        raise Error(f"{graph.name} has opset {opset}, and meshfold knows up to {NEWEST_OPSET}. Export it for that one.")
    importer = _Importer(graph, opset, {(each.domain, each.name, each.overload): each for each in model.functions})
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    values: dict[str, Node | None] = {"": None}  # An input that is left out has no name.
    values |= {name: _input(graph, name, tensor, given.get(name)) for name, tensor in declared.items()}
    refused: dict[str, list[str]] = {}

    for number, node in enumerate(model.graph.node):
        graph.label = node.name or f"{node.op_type}_{number}"
        try:
            importer.check(node)
            for name in node.input:
                if name in weights and name not in values:
                    values[name] = _weight(graph, weights[name])
            # What follows a refused node lacks its inputs, and can only be checked by name.
            if not refused or all(name in values for name in node.input):
                values |= importer.results(node, values)
        except Unsupported as reason:
            refused.setdefault(reason.of(node.op_type), []).append(graph.label)
        except Error as error:
            raise Error(f"{graph.name}: node {graph.label} ({node.op_type}): {str(error).rstrip('.')}.") from None
    if refused:
        heading = f"{graph.name} has nodes that are not supported. docs/models.md lists what is."
        raise Error("\n".join([heading, *(f"  {kind}: {', '.join(names)}" for kind, names in refused.items())]))

    for output in model.graph.output:
        result = graph.constant(_array(weights[output.name])) if output.name in weights else values.get(output.name)
        if result is None:
            raise Error(f"{graph.name}: no node gives the output {output.name}.")
        graph.outputs.append(result)


def _input(graph: Graph, name: str, tensor: Tensor, given: Any) -> Node:
    is_known = given is not None and not isinstance(given, Tensor)
    value = as_array(given).astype(tensor.dtype.numpy, copy=False) if is_known else None
    return graph.input(name, tensor.sizes, tensor.dtype, value)


class _Importer(NamedTuple):
    graph: Graph
    opset: int
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    """Those that the model defines."""

    def check(self, node: onnx.NodeProto) -> None:
        is_known = node.domain in _STANDARD and (node.op_type in OPERATORS or node.op_type in EXPANDED)
        is_known |= node.domain == _CONTRIBUTED and node.op_type in CONTRIBUTED
        if not is_known and (node.domain, node.op_type, node.overload) not in self.functions:
            raise Unsupported("")

    def results(self, node: onnx.NodeProto, values: Mapping[str, Node | None]) -> dict[str, Node]:
        if not all(name in values for name in node.input):
            raise Error("one of its inputs is the output of no earlier node")
        operands = [values[name] for name in node.input]
        results: Sequence[Node | None]
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            results = self._called(function, node, operands, function.attribute_proto)
        else:
            with self._refusing_if_unsound(node, operands):
                results = self._expanded(node, operands) if node.op_type in EXPANDED else self._handled(node, operands)
        if any(node.output[len(results) :]):
            raise Unsupported(f"only its first {len(results)} outputs are supported")
        named = zip(node.output, results, strict=False)
        found = {name: self._settled(result) for name, result in named if name and result}
        self.graph.results.update(found.values())
        return found

    @contextmanager
    def _refusing_if_unsound(self, node: onnx.NodeProto, operands: Sequence[Node | None]) -> Iterator[None]:
        """Handlers take a node to be sound. If one fails, ONNX's own checks say whether that is the file's fault."""
        try:
            yield
        except Error:
            raise
        except Exception as failure:
            if complaint := self._complaint(node, operands):
                raise Error(f"it is not sound ONNX: {complaint}") from None
            failure.add_note(f"While importing the node {self.graph.label} ({node.op_type}).")
            raise

    def _complaint(self, node: onnx.NodeProto, operands: Sequence[Node | None]) -> str:
        if node.domain not in _STANDARD:
            return ""
        given = {name: operand for name, operand in zip(node.input, operands, strict=True) if operand}
        types = {name: _type_proto(operand) for name, operand in given.items()}
        known = {name: x for name, x in given.items() if x.is_constant or x in self.graph.given}
        data = {name: numpy_helper.from_array(value_of(x, self.graph.given)) for name, x in known.items()}
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return str(error).strip().partition("\n")[0]
        return ""

    def _settled(self, node: Node) -> Node:
        """Arithmetic on shapes is done at once, so that what is fixed in it becomes a constant."""
        sizes = None if node.is_constant else sizes_in(node)
        return node if sizes is None else self.graph.constant(sizes.tolist(), node.dtype)

    def _handled(self, node: onnx.NodeProto, operands: list[Node | None]) -> Sequence[Node]:
        handler = _HANDLERS[node.op_type]
        attributes = {each.name: _attribute(each) for each in node.attribute}
        operator = Operator(self.graph, self.opset, len(node.output))
        signature = inspect.signature(handler)
        try:
            bound = signature.bind(operator, *operands, **attributes)
        except TypeError as error:
            raise Unsupported(str(error).replace("keyword argument", "attribute")) from None
        for name, given in bound.arguments.items():
            is_left_out = None in given if isinstance(given, tuple) else given is None
            if is_left_out and signature.parameters[name].default is inspect.Parameter.empty:
                raise Error("it leaves out an input that it needs")
        returned = handler(operator, *operands, **attributes)
        return [returned] if isinstance(returned, Node) else returned

    def _expanded(self, node: onnx.NodeProto, operands: list[Node | None]) -> list[Node | None]:
        if not onnx.defs.has(node.op_type, self.opset):
            raise Unsupported(f"opset {self.opset} has none")
        schema: Any = onnx.defs.get_schema(node.op_type, self.opset)
        if schema.has_context_dependent_function:
            types = [_type_proto(each).SerializeToString() for each in operands]
            text = schema.get_context_dependent_function(node.SerializeToString(), types)
            function = onnx.FunctionProto.FromString(text)
        else:
            function = schema.function_body if schema.has_function else onnx.FunctionProto()
        if not function.node:
            raise Unsupported("the standard does not define this form of it by other operators")
        defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
        return self._called(function, node, operands, defaults)

    def _called(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        operands: list[Node | None],
        defaults: Iterable[onnx.AttributeProto],
    ) -> list[Node | None]:
        given = {each.name: each for each in (*defaults, *call.attribute)}
        values = dict.fromkeys(["", *function.input]) | dict(zip(function.input, operands, strict=False))
        # A function that calls itself is then not found, and so is refused.
        key = function.domain, function.name, function.overload
        within = self._replace(functions={other: each for other, each in self.functions.items() if other != key})
        for node in function.node:
            try:
                within.check(node)
                values |= within.results(_bound(node, given), values)
            except Unsupported as reason:
                raise Unsupported(f"it holds {node.op_type}{f', and {reason}' if str(reason) else ''}") from None
        return [values.get(name) for name in function.output]


def _type_proto(node: Node | None) -> onnx.TypeProto:
    if node is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(node.dtype.numpy),
        [size if isinstance(size, int) else str(size) for size in node.shape],
    )


def _bound(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """A node of a function, with the caller's attributes where it refers to them."""
    bound = helper.make_node(node.op_type, node.input, node.output, domain=node.domain, overload=node.overload)
    for each in node.attribute:
        value = given.get(each.ref_attr_name) if each.ref_attr_name else each
        if value is not None:
            bound.attribute.append(value)
            bound.attribute[-1].name = each.name
    return bound


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
