"""Small models, each of which has some of the decisions that are made across launches."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import meshfold as mf

FAST = {"accumulate": "bf16", "exp": "fast"}


class Encoder(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm, self.q, self.k, self.v = nn.LayerNorm(width), *(nn.Linear(width, width) for _ in "qkv")
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        normed = self.norm(x)
        heads = (each(normed).unflatten(-1, (2, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.down(functional.gelu(self.up(mixed + normed)))


class Gated(nn.Module):
    def __init__(self, width=64, inner=96):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Branches(nn.Module):
    """The second branch can start before the first one's norm."""

    def __init__(self):
        super().__init__()
        self.wide, self.norm, self.narrow = nn.Linear(256, 192), nn.LayerNorm(192), nn.Linear(256, 64)

    def forward(self, x):
        return self.norm(self.wide(x)).T @ self.narrow(x).relu()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.spatial = nn.Conv2d(3, 32, 7, 2, 3), nn.Conv2d(32, 32, 3, 1, 1)
        self.pointwise, self.strided = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, 2, 1)

    def forward(self, x):
        x = functional.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        return self.strided((self.pointwise(self.spatial(x).relu()) + x).relu())


class Example(NamedTuple):
    make: Callable
    shape: tuple[int, ...]
    options: dict
    spelled: tuple[str, ...]
    """What its Metalium must contain, for it to show what it is named for."""
    cores: str = "2x2"

    def model(self):
        torch.manual_seed(0)
        return self.make().to(torch.bfloat16).eval().requires_grad_(False)

    def compile(self, target="wormhole", **more):
        changes = {"chip.array.shape": self.cores}
        return mf.compile(
            self.model(), mf.Tensor(self.shape, "bf16"), target=target, set=changes, **self.options | more
        )

    def exact(self, x):
        return self.model().double()(torch.as_tensor(x).double()).numpy()


EXAMPLES = {
    "ragged-sequences-in-shards": Example(
        Encoder,
        (2, 50, 64),
        FAST,
        ("Shards<", "lay_on_shard", "matmul+matmul+matmul", "gelu_tile", "reduce_block_max_row", "rsqrt_faces"),
    ),
    "gated-chain": Example(Gated, (128, 64), {"pin": {"launches.0.merges": "1 2"}}, ("matmul+matmul+matmul",)),
    "convolutions": Example(
        Residual,
        (2, 3, 16, 64),
        FAST | {"storage": "bfp8"},
        ("bands.read", "bands.fill", "relu_max_tile_pack", "Shards<"),
    ),
    "images-in-sets": Example(
        Residual, (16, 3, 12, 64), FAST | {"storage": "bfp8"}, ("strips_of<", "bands.write", "bands.fill")
    ),
    "side-by-side": Example(Branches, (64, 256), {"pin": {"launches.2.beside": 2}}, ("_launch_together({0:",), "3x2"),
    "woken-by-others": Example(
        Branches, (64, 256), {"pin": {f"launches.{n}.beside": n for n in (1, 2, 3)}}, ("READERS", "woken_sem"), "4x2"
    ),
    "a-tile-to-a-core": Example(
        lambda: nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 512)), (64, 32), {"tune": False}, ("lay_on_shard",), "4x2"
    ),
    "in-parts": Example(Encoder, (4, 24, 64), {"pin": {"parts": 2}}, ("layer0_1",)),
    "weights-laid-out": Example(lambda: nn.Linear(512, 768), (32, 512), {"storage": "bfp8"}, ("in_dram=True",), "4x3"),
}
