"""For each KTIR file of torch-spyre/spyre-kernels: its scalar arguments, and what NumPy says that it writes.

The files' own names repeat, so a case is a pattern for the end of a path. As in `ktir_expected`, each function takes
the tensors by name, in float64. Those of Llama's operators are in Spyre's layout, whose rows are sticks of 64.
"""

import numpy as np
from ktir_expected import half, softmax

CASES = {}
STICK = 64
EPSILON = 0.125
"""Large enough to show in a result."""


def case(*patterns, **scalars):
    def register(function):
        CASES.update(dict.fromkeys(patterns, (scalars, function)))
        return function

    return register


def operator(name, file="*"):
    return f"torch.{name}_spyre/{file}"


def elementwise(function, *patterns, inputs=1, result=None):
    """The result is the argument after the inputs, unless it is named."""

    @case(*patterns)
    def _(t):
        t[result or f"arg{inputs}"][...] = function(*(t[f"arg{n}"] for n in range(inputs)))


elementwise(np.add, operator("add.[2-8]"), inputs=2)
elementwise(np.copy, operator("mul.[19]"), operator("zeros.1"), operator("*.silu.?", "*_0.ktir"))
elementwise(lambda x, scale: x * scale.reshape(-1, 1, STICK), operator("mul.2"), inputs=2)
elementwise(np.multiply, operator("mul.[3-8]"), operator("mul.1[0-6]"), operator("matmul.?"), inputs=2)
elementwise(np.negative, operator("neg.?"), operator("*.silu.?", "*_1.ktir"))
elementwise(np.square, operator("pow.?"))
elementwise(np.exp, operator("*.silu.?", "*_2.ktir"), result="arg0")
elementwise(lambda x: x + 1, operator("*.silu.?", "*_3.ktir"), result="arg0")
elementwise(np.divide, operator("*.silu.?", "*_4.ktir"), inputs=2, result="arg0")


# Beside numbers near 1, its constant would be rounded away.
@case(operator("add.1"), arg0=np.linspace(-1e-4, 1e-4, 768, dtype=np.float16).reshape(1, 12, STICK))
def _(t):
    t["arg1"][...] = t["arg0"] + 1e-5


@case(operator("rsqrt.1"), arg0=np.geomspace(1e-3, 1e3, 768, dtype=np.float16).reshape(1, 12, STICK))
def _(t):
    t["arg1"][...] = t["arg0"] ** -0.5


def from_sticks(x):
    """A matrix is kept as columns of sticks, one after another."""
    return np.hstack(list(x))


@case(operator("*.linear.?", "*_0.ktir"))
def _(t):
    transposed = from_sticks(t["arg0"]).T
    t["arg1"][...] = np.hsplit(transposed, len(t["arg1"]))


def linear(depth):
    def product(t):
        weights = from_sticks(t["arg1"])
        rows = t["arg0"].reshape(-1, len(weights))
        t["arg2"].flat = rows[:, :depth] @ weights[:depth]

    return product


case(operator("*.linear.[1268]", "*_1.ktir"))(linear(4096))
# Its tiles cover only the first half of the 4,096 terms that its views have.
case(operator("*.linear.7", "*_1.ktir"))(linear(2048))


@case("decode_softmax_reducev/kernel.ktir", num_splits=4)
def _(t):
    splits = t["mid_o"].reshape(32, 4, 65)
    values, logits = splits[..., :64], splits[..., 64]
    t["output"][...] = np.einsum("ps,psd->pd", softmax(logits), values)
    t["lse_out"][...] = np.log(np.exp(logits).sum(1))


@case("matmul/kernel.ktir", M=128, N=128, K=128)
def _(t):
    t["C"][...] = t["A"] @ t["B"]


@case("paged_attn/spyre_aware.ktir", arg5=0.375)
def _(t):
    slots = t["arg3"]
    queries, keys = half(t["arg0"] * 0.375), half(t["arg1"][slots] * 0.375)
    weights = softmax(np.einsum("bqhd,bkhd->bhqk", queries, keys))
    t["arg4"][...] = np.einsum("bhqk,bkhd->bhqd", weights, t["arg2"][slots])


@case("reshape_and_cache/kernel.ktir", slot_mapping=np.random.default_rng(0).permutation(64)[:32])
def _(t):
    t["key_cache"][t["slot_mapping"]] = t["key"]
    t["value_cache"][t["slot_mapping"]] = t["value"]


def rms_norm(source, weights, result):
    def normalise(t):
        x = t[source]
        t[result][...] = x / np.sqrt((x**2).mean(1, keepdims=True) + EPSILON) * t[weights]

    return normalise


case("rms_norm/kernel.ktir", N=4096, eps=EPSILON, BLOCK_SIZE=1024)(rms_norm("X", "W", "Y"))
# No tile of 1,024 divides these rows.
case("kernels/rms_norm/tensor_descriptor.ktir", arg3=32, arg4=3000, arg5=EPSILON)(rms_norm("arg0", "arg1", "arg2"))
case(
    "vllm/rms_norm/tensor_descriptor.ktir",
    n_rows=32,
    n_cols=4096,
    input_row_stride=4096,
    output_row_stride=4096,
    eps=EPSILON,
)(rms_norm("input_ptr", "weight_ptr", "output_ptr"))


@case("silu_and_mul/kernel.ktir", d=1024, X=np.random.default_rng(0).normal(0, 5, (32, 2048)).astype(np.float16))
def _(t):
    gate, up = np.hsplit(t["X"], 2)
    t["Y"][...] = np.minimum(gate / (1 + np.exp(-gate)), 7) * up.clip(-7, 7)


@case("embedding/kernel.ktir")
def _(t):
    t["output"][...] = t["embeddings"][t["indices"]]


@case("mrope/kernel.ktir", num_q_heads=8, num_kv_heads=8)
def _(t):
    turn = (t["cos_ptr"] + 1j * t["sin_ptr"])[:, None]
    for name in "qk":
        halves = t[name].reshape(32, 8, 2, 32)
        turned = (halves[:, :, 0] + 1j * halves[:, :, 1]) * turn
        t[name].flat = np.stack([turned.real, turned.imag], axis=2)


@case("ranks/kernel.ktir", vocab_size=4096, BLOCK_SIZE=1024)
def _(t):
    chosen = np.take_along_axis(t["logits"], t["token_ids"][:, None], axis=1)
    t["output"][...] = (t["logits"] >= chosen).sum(1)
