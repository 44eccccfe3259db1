"""Small models for a mesh, with the splits that show each kind of parallelism."""

import torch
from torch import nn
from torch.nn import functional


def on_chips(shape, target="wormhole-galaxy", cores="2x2"):
    return {"target": target, "set": {"system.array.shape": shape, "chip.array.shape": cores}, "tune": False}


class Block(nn.Module):
    """Attention with fused projections, and then a gated layer."""

    def __init__(self, width=64, heads=2):
        super().__init__()
        self.heads, self.norm = heads, nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate, self.up, self.down = nn.Linear(width, 128), nn.Linear(width, 128), nn.Linear(128, width, bias=False)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        heads = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        x = x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    def __init__(self, count=4, width=32):
        super().__init__()
        self.matrices = nn.Parameter(torch.randn(count, width, width) / width**0.5)

    def forward(self, x, chosen):
        return torch.bmm(x[:, None], self.matrices[chosen])[:, 0].relu()


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(16, 32, 3, 1, 1), nn.Conv2d(32, 32, 3, 2), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).mean((2, 3)))


class Remembering(nn.Module):
    """It changes state, and an input."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("total", torch.zeros(12, 64))

    def forward(self, x):
        y = self.layer(x + self.total)
        self.total.add_(y.tanh())
        x.mul_(0.5)
        return y.softmax(0)


def seeded(make):
    torch.manual_seed(0)
    return make().eval().requires_grad_(False)


class Deep(nn.Module):
    """Its layers all take a scale that depends on the batch."""

    def __init__(self, layers=6, width=32):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.scaling = nn.Linear(width, width)

    def forward(self, x):
        scale = self.scaling(x).sigmoid()
        for layer in self.layers:
            x = x + layer(x).tanh() * scale
        return x


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def tiny_llama(folder):
    """Two chips can share its heads in whole tiles."""
    import transformers as hf

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, vocab_size=256, initializer_range=0.1, **sizes))
    model.eval().save_pretrained(folder)
    return model


TENSOR_PARALLEL = {
    **{f"mesh.splits.*{name}_proj*": "n" for name in ("q", "k", "v", "gate", "up")},
    **{f"mesh.splits.*{name}_proj*": "k>n" for name in ("o", "down")},
}
