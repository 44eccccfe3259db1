"""Small kernels and plans to execute, each with its own NumPy reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from support import device_kernels

import meshfold as mf

EXAMPLES, LIGER = Path(__file__).parents[2] / "examples", Path(__file__).parents[1] / "support/liger_hosts.py"

# HiFi2 drops the last of one operand's 8 bits, which costs a product up to 2**-7 of itself, and a result is
# rounded to bf16, by up to 2**-8. A reduction's result is cut to 8 bits. Errors are root mean squares.
PRODUCT = 2**-7 + 2**-8
NORMALISED = 2 * PRODUCT + 2**-7
ATTENDED = 2 * PRODUCT + NORMALISED


@dataclass(frozen=True)
class Case:
    source: object
    tensors: dict[str, str]
    expected: Callable
    """Takes the tensors by name."""
    pin: dict = field(default_factory=dict)
    """In a fold, `{0}` is the first axis of the grid, whatever a front end calls it."""
    options: dict = field(default_factory=dict)
    error: float = PRODUCT
    cores: str = "2x2"
    spelled: tuple[str, ...] = ()
    """What the emitted kernels must contain, for the case to show what it is named for."""
    needs: str = "meshfold"
    """The module without which it is skipped."""

    def compile(self, chip):
        parts = {name: text.split(":") for name, text in self.tensors.items()}
        tensors = {name: mf.Tensor([*map(int, shape.split("x"))], dtype) for name, (shape, dtype) in parts.items()}
        changes = {"chip.array.shape": self.cores} if self.cores else {}
        compile = partial(mf.compile, self.source, target=chip, set=changes, **tensors, **self.options)
        if "{" not in self.pin.get("fold", ""):
            return compile(pin=self.pin)
        axes = compile()._launches[0].problem.kernel.grid
        return compile(pin=self.pin | {"fold": self.pin["fold"].format(*axes)})


def tilelang(name, tensors, expected, error, **options):
    return Case(f"{EXAMPLES}/tilelang_kernels.py:{name}", tensors, expected, {}, options, error, needs="tilelang")


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attend(q, k, v, causal=False):
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], axis=1) for each in (k, v))
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    return softmax(np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not causal), scores, -np.inf)) @ v


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def matmul(m, k, n, pin, dtypes=("bf16", "bf16"), source="matmul", **more):
    return Case(source, {"a": f"{m}x{k}:{dtypes[0]}", "b": f"{k}x{n}:{dtypes[1]}"}, lambda a, b: a @ b, pin, **more)


def shared(a, b, **more):
    return {"fold": "m:2 n:2", "blocks.k": 32, "moves.a.share": a, "moves.b.share": b, **more}


def ragged(activation, function):
    return Case(
        "matmul",
        {"a": "50x70:bf16", "b": "70x40:bf16", "bias": "40:bf16"},
        lambda a, b, bias: function(a @ b + bias),
        shared("multicast", "forward"),
        {"activation": activation},
        NORMALISED if activation == "gelu" else PRODUCT,
        spelled=("cut<0, 1>", "cut<1, 0>"),
    )


def fetched(a, b, cores=2, **more):
    """Both operands are multicast, each by its own kind of fetcher."""
    pin = shared("multicast", "multicast", fold=f"m:{cores} n:{cores}", **more)
    pin |= {"moves.a.fetcher": a, "moves.b.fetcher": b}
    return matmul(32 * cores, 128, 32 * cores, pin, cores=f"{cores}x{cores}", spelled=MULTICAST)


def functions(**references):
    def expected(x, y):
        firsts = {name: np.abs(x) + 0.5 if name in device_kernels.OF_POSITIVES else x for name in references}
        return np.stack([function(firsts[name], y) for name, function in references.items()])

    tensors, options = dict.fromkeys("xy", "32x32:bf16"), {"functions": " ".join(references)}
    return Case(device_kernels.mapped, tensors, expected, options=options)


def masked(x):
    m, n = np.indices(x.shape)
    return np.where((m + n) % 3 == 0, np.where((n <= m) & (m - 20 < n), x, 2), -1)


def by_position(x):
    m, n = np.indices(x.shape)
    return np.where((2 * n < m) | (n == 40), x, -x) + (n - m) / 64


def full_row(cores):
    pin = {"fold": f"n:{cores}", "blocks.k": 32, "moves.a.share": "multicast"}
    return matmul(32, 32, 32 * cores, pin, cores=f"{cores}x1", spelled=(f"2048, {cores - 1}, /*linked=*/true",))


MULTICAST, SEND = ("noc_async_write_multicast",), ("noc_async_write(",)
AHEAD = {"moves.a.ahead": True, "moves.b.ahead": True, "moves.a.depth": 3, "moves.b.depth": 2}
ONE_TILE = {"blocks.m": 32, "blocks.n": 32}
HEADS = {"q": "1x2x64x32:bf16", "k": "1x2x64x32:bf16", "v": "1x2x64x32:bf16"}

CASES = {
    "triton": matmul(64, 64, 64, {"fold": "{0}:2 {1}:2"}, source=f"{EXAMPLES}/triton_matmul.py:matmul", needs="triton"),
    "tilelang-matmul": tilelang("matmul", {"a": "70x100:bf16", "b": "100x40:bf16"}, lambda a, b: a @ b, PRODUCT),
    "tilelang-dequantising": tilelang(
        "dequantising_matmul",
        {"a": "32x64:bf16", "codes": "32x32:u8", "scales": "32x1:bf16"},
        lambda a, codes, scales: a @ ((np.stack([codes % 16, codes // 16], -1).reshape(32, 64) - 8) * scales).T,
        2 * PRODUCT,
    ),
    "tilelang-attention": tilelang(
        "attention", dict.fromkeys("qkv", "1x2x70x32:bf16"), partial(attend, causal=True), ATTENDED, causal=True
    ),
    "tilelang-rms-norm": tilelang(
        "rms_norm", {"x": "50x96:bf16", "gain": "96:bf16"}, lambda x, gain: rms_norm(x, gain), NORMALISED
    ),
    "triton-attention": Case(
        f"{EXAMPLES}/triton_attention.py:attention",
        dict.fromkeys("qkv", "1x2x50x32:bf16"),
        lambda q, k, v: attend(q, k, v, causal=True),
        {"fold": "{0}:2 {1}:2"},
        {"causal": True},
        ATTENDED,
        needs="triton",
    ),
    "liger-rms-norm": Case(
        f"{LIGER}:rms_norm",
        {"x": "100x50:bf16", "weight": "50:bf16"},
        rms_norm,
        {"fold": "{0}:4"},
        error=NORMALISED + PRODUCT,
        needs="liger_kernel",
    ),
    "liger-swiglu": Case(
        f"{LIGER}:swiglu",
        dict.fromkeys(("gate", "up"), "2x32x50:bf16"),
        lambda gate, up: gate / (1 + np.exp(-gate)) * up,
        {"fold": "{0}:2 {1}:2"},
        error=NORMALISED,
        needs="liger_kernel",
    ),
    "ragged-relu": ragged("relu", lambda x: np.maximum(x, 0)),
    "ragged-gelu": ragged("gelu", gelu),
    "multicast-2d": matmul(64, 96, 64, shared("multicast", "multicast"), spelled=MULTICAST),
    "multicast-1d": matmul(
        32, 64, 128, {"fold": "n:4", "blocks.k": 32, "moves.a.share": "multicast"}, spelled=MULTICAST
    ),
    "forward": matmul(32, 96, 128, {"fold": "n:4", "blocks.k": 32, "moves.a.share": "forward"}, spelled=SEND),
    "split-k-tree": matmul(32, 256, 32, {"fold": "k:4", "blocks.k": 32, "combine": "tree"}, spelled=SEND),
    "split-k-chain": matmul(32, 128, 64, {"fold": "k:4", "combine": "chain"}, spelled=SEND),
    "waves": matmul(128, 64, 128, shared("multicast", "multicast", **ONE_TILE), spelled=("m_core < 2",)),
    "first-and-last": fetched("first", "last"),
    "diagonals": fetched("diagonal", "antidiagonal", 3),
    "read-ahead-in-turn": replace(fetched("turn", "turn", **AHEAD), spelled=("round_ring",)),
    "read-ahead-forwarded": matmul(
        96, 64, 64, shared("forward", "forward", **AHEAD, **ONE_TILE), spelled=("round_ring", *SEND)
    ),
    "swapped-networks": matmul(
        64, 64, 64, shared("multicast", "separate", swap_from="1x1"), spelled=("'reader.cpp', 'noc1'",)
    ),
    "held-across-waves": matmul(
        64,
        64,
        128,
        shared("multicast", "multicast", order="m n", **ONE_TILE, **{"moves.a.hold": "n", "moves.a.depth": 1}),
        spelled=("cb_pop_front(a_cb, 2)",),
    ),
    "sharded-owners": replace(fetched("owner", "owner"), options={"layout": "l1"}, spelled=("'a': Shards((32, 64)",)),
    "uneven-subblocks": matmul(32, 32, 224, {"fold": "m:1", "blocks.n": 224}, spelled=("_now",)),
    "f32": matmul(64, 64, 64, shared("multicast", "separate"), ("f32", "f32"), error=2**-9),
    "bfp8-weights": matmul(64, 64, 64, shared("separate", "multicast"), ("bf16", "bfp8")),
    "bfp4-weights": matmul(64, 32, 64, shared("separate", "multicast"), ("bf16", "bfp4")),
    "bfp8": matmul(64, 50, 64, shared("multicast", "forward"), ("bfp8", "bfp8"), error=PRODUCT + 2**-6),
    "ragged-bfp8": Case("softmax", {"x": "32x40:bf16"}, softmax, {}, {"out_dtype": "bfp8"}, NORMALISED + 2**-6),
    "bf16-accumulation": matmul(
        64, 64, 64, shared("forward", "forward"), options={"accumulate": "bf16"}, error=PRODUCT + 4 * 2**-8
    ),
    "transposed": Case(
        "matmul",
        {"a": "64x64:bf16", "b": "128x64:bf16"},
        lambda a, b: a.swapaxes(-1, -2) @ b.T,
        {"fold": "m:2 n:2"},
        {"transpose_a": True, "transpose_b": True},
        spelled=("transpose_tile",),
    ),
    "two-launches": Case(
        device_kernels.two_layers,
        {"x": "2x20x32:bf16", "w1": "32x64:bf16", "w2": "64x32:bf16"},
        lambda x, w1, w2: (x @ w1 @ w2).reshape(40, 32),
        error=2 * PRODUCT,
    ),
    "columns": Case(
        device_kernels.reduced_twice,
        {"x": "40x128:bf16"},
        lambda x: x - x.max(0) + x.sum(0),
        {"fold": "n:4"},
        spelled=("REDUCE_COL", "cut<1, 0>"),
    ),
    "masks": Case(
        device_kernels.masked,
        {"x": "64x64:bf16"},
        masked,
        {"fold": "m:2 n:2"},
        spelled=("cut<-1, 1>", "cut<1, -1>", "_lanes.store("),
    ),
    "positions": Case(
        device_kernels.by_position,
        {"x": "64x64:bf16"},
        by_position,
        {"fold": "m:2 n:2"},
        spelled=("line_below<", "line_equals<", "line_plus<"),
    ),
    "truth-values": Case(
        device_kernels.chosen,
        {"keep": "32x40:bool", "x": "32x40:bf16"},
        lambda keep, x: np.where((keep != 0) & (x > 0), x, 1) + 2 * (x > 0),
        spelled=("bfloat4_b",),
    ),
    "exact-functions": functions(
        neg=lambda x, y: -x,
        floor=lambda x, y: np.floor(x),
        ceil=lambda x, y: np.ceil(x),
        min=np.minimum,
        max=np.maximum,
        lt=np.less,
        le=np.less_equal,
        eq=np.equal,
        ne=np.not_equal,
    ),
    "approximate-functions": functions(
        sqrt=lambda x, y: x**0.5,
        rsqrt=lambda x, y: x**-0.5,
        recip=lambda x, y: 1 / x,
        exp2=lambda x, y: 2**x,
        log=lambda x, y: np.log(x),
        log2=lambda x, y: np.log2(x),
        sin=lambda x, y: np.sin(x),
        cos=lambda x, y: np.cos(x),
        tanh=lambda x, y: np.tanh(x),
        sigmoid=lambda x, y: 1 / (1 + np.exp(-x)),
        div=np.divide,
        pow=np.power,
    ),
    "held-softmax": Case(
        "softmax",
        {"x": "128x64:bf16"},
        softmax,
        {"fold": "m:4", "blocks.n": 32, "moves.x.hold": "n", "moves.x.depth": 1},
        {"accumulate": "bf16", "exp": "fast"},
        2 * NORMALISED,
        spelled=("cb_pop_front(x_cb, 2)", "exp_tile<true>"),
    ),
    "softmax": Case("softmax", {"x": "100x50:bf16"}, softmax, {"fold": "m:4", "blocks.n": 32}, {}, NORMALISED),
    "rms-norm": Case(
        "rms_norm",
        {"x": "100x50:bf16", "weight": "50:bf16"},
        rms_norm,
        {"fold": "m:4", "blocks.n": 32},
        error=NORMALISED + PRODUCT,
    ),
    "causal-attention": Case(
        "attention",
        HEADS,
        lambda q, k, v: attend(q, k, v, causal=True),
        {"fold": "head:2 m:2", "blocks.n": 32},
        {"causal": True},
        ATTENDED,
        spelled=("keeps_none", "cut<"),
    ),
    "decode": Case(
        "decode",
        {"q": "1x4x1x32:bf16", "k": "1x2x60x32:bf16", "v": "1x2x60x32:bf16"},
        attend,
        {"fold": "head:2 n:2"},
        error=ATTENDED,
        spelled=SEND,
    ),
}
FULL_ROWS = {"wormhole": full_row(8), "blackhole": full_row(13)}

FULL_SIZE = {
    "matmul": matmul(4096, 4096, 4096, {}, cores=""),
    "attention": Case(
        "attention",
        dict.fromkeys("qkv", "1x8x4096x128:bf16"),
        attend,
        options={"causal": True},
        cores="",
    ),
}


CASES["split-row"] = Case(
    "softmax", {"x": "20x230:bf16"}, softmax, {"fold": "n:4"}, error=NORMALISED, spelled=("spread",)
)
CASES["split-row-of-three"] = Case(
    "rms_norm", {"x": "20x280:bf16", "weight": "280:bf16"}, rms_norm, {"fold": "n:3", "blocks.n": 32}, error=NORMALISED
)

STREAMED = {"blocks.k": 64, "moves.b.ahead": True, "moves.b.depth": 3, "moves.b.mover": "reader"}
STREAMED |= {"moves.a.mover": "writer", "moves.a.share": "multicast"}
CASES["slabs-beside-banks"] = matmul(
    32,
    192,
    200,
    {"fold": "n:4", "at": "2x1 0x0 1x2 0x1", "tensors.b.page": "192x64", "tensors.b.pitch": 4, **STREAMED},
    ("bf16", "bfp8"),
    cores="3x3",
    spelled=("in_dram=True", "ReadsInTurn"),
)
CASES["written-behind"] = matmul(
    128, 96, 128, shared("forward", "forward", **ONE_TILE, **{"moves.c.behind": True, "moves.a.mover": "writer"})
)
CASES["in-place"] = Case(
    device_kernels.added,
    dict.fromkeys("xy", "256x64:bf16"),
    lambda x, y: x + y,
    {"fold": "m:4", "blocks.m": 32, "blocks.n": 64, "deal": "blocked", "along": "x", "width": 2},
    {"layout": "l1"},
    spelled=("lay_on_shard",),
)
CASES["tanh-under-products"] = Case(
    device_kernels.squashed_product,
    {"a": "64x32:bf16", "b": "32x192:bf16"},
    lambda a, b: np.tanh(a @ b),
    {"fold": "m:2"},
    error=NORMALISED,
    spelled=("tanh_tile_pack",),
)
CASES["narrow-exponential"] = Case("attention", HEADS, attend, {"fold": "head:2 m:2"}, error=ATTENDED)
CASES["fast-attention"] = Case(
    "attention",
    HEADS,
    attend,
    {"fold": "head:2 m:2", "blocks.n": 32},
    {"exp": "fast", "accumulate": "bf16"},
    2 * ATTENDED,
)
