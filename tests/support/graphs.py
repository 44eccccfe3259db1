"""ONNX models, written as text."""

import pytest

onnx = pytest.importorskip("onnx")


def saved(folder, inputs, outputs, body):
    text = f'<ir_version: 11, opset_import: ["" : 23]> model ({inputs}) => ({outputs}) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path := folder / "model.onnx")
    return path


def chain_of_products(folder, rows, widths):
    """In bf16, with its weights as inputs."""
    count = len(widths) - 1
    weights = "".join(f", bfloat16[{widths[n]},{widths[n + 1]}] w{n}" for n in range(count))
    body = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(count))
    return saved(folder, f"bfloat16[{rows},{widths[0]}] x0{weights}", f"bfloat16[] x{count}", body)
