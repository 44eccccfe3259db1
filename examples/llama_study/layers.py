"""Writes one layer of Llama 3 8B as ONNX, for prefill and for decode. Weights are inputs, so only their shapes exist.

Rotary embeddings, which are element-wise, are left out, and so is the causal mask.
"""

from pathlib import Path

import onnx

LAYER = """
<ir_version: 11, opset_import: ["" : 23]>
layer (
    bfloat16[{rows}, 4096] x, bfloat16[4096] gain, bfloat16[4096, 6144] wqkv, bfloat16[4096, 4096] wo,
    bfloat16[4096, 14336] wgate, bfloat16[4096, 14336] wup, bfloat16[14336, 4096] wdown,
    bfloat16[{batch}, 8, 2048, 128] keys, bfloat16[{batch}, 8, 2048, 128] values
) => (bfloat16[] y, bfloat16[] qkv) <
    int64[1] first = {{0}}, int64[1] last = {{4096}}, int64[1] columns = {{1}}, int64[2] flat = {{{rows}, 4096}},
    int64[5] heads = {{{batch}, {tokens}, 8, 4, 128}}, int64[4] stacked = {{{batch}, 8, -1, 128}},
    int64[5] apart = {{{batch}, 8, 4, {tokens}, 128}}
> {{
    [norm] a = RMSNormalization(x, gain)
    [qkv] qkv = MatMul(a, wqkv)
    q = Slice(qkv, first, last, columns)
    q5 = Reshape(q, heads)
    grouped = Transpose <perm = [0, 2, 3, 1, 4]> (q5)
    q4 = Reshape(grouped, stacked)
    turned = Transpose <perm = [0, 1, 3, 2]> (keys)
    scores = MatMul(q4, turned)
    weights = Softmax(scores)
    [attention] mixed = MatMul(weights, values)
    m5 = Reshape(mixed, apart)
    joined = Transpose <perm = [0, 3, 1, 2, 4]> (m5)
    m2 = Reshape(joined, flat)
    [out] o = MatMul(m2, wo)
    h = Add(x, o)
    [second_norm] b = RMSNormalization(h, gain)
    [gate] g = MatMul(b, wgate)
    s = Sigmoid(g)
    silu = Mul(g, s)
    [up] u = MatMul(b, wup)
    gated = Mul(silu, u)
    [down] d = MatMul(gated, wdown)
    y = Add(h, d)
}}
"""

for name, batch, tokens in (("prefill", 1, 2048), ("decode", 8, 1)):
    model = onnx.parser.parse_model(LAYER.format(batch=batch, tokens=tokens, rows=batch * tokens))
    onnx.save(model, Path(__file__).with_name(f"{name}.onnx"))
