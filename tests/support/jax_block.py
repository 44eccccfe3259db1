"""One transformer block in JAX, and the same in PyTorch."""

import numpy as np


def weights_for(width, heads, key_heads):
    random, keys = np.random.default_rng(0), width // heads * key_heads
    shapes = {"q": (width, width), "k": (width, keys), "v": (width, keys), "o": (width, width)}
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width), "gain": (2, width), "bias": (2, width)}
    return {name: random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}


def block_for(width, heads, key_heads, dtype="float32"):
    import jax
    from jax import numpy as jnp

    w = {name: jnp.asarray(each, dtype) for name, each in weights_for(width, heads, key_heads).items()}

    def norm(x, which):
        wide = x.astype(jnp.float32)
        normed = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + 1e-5)
        return normed.astype(dtype) * w["gain"][which] + w["bias"][which]

    def block(x):
        normed = norm(x, 0)
        q, k, v = ((normed @ w[name]).reshape(*x.shape[:2], -1, width // heads) for name in "qkv")
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
        return x + jax.nn.gelu(norm(x, 1) @ w["up"]) @ w["down"]

    return block


def torch_block_for(width, heads, key_heads, dtype="float32"):
    import torch
    from torch.nn import functional

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.ParameterDict(
                {k: torch.tensor(x) for k, x in weights_for(width, heads, key_heads).items()}
            )

        def norm(self, x, which):
            return functional.layer_norm(x, (width,), self.w["gain"][which], self.w["bias"][which])

        def forward(self, x):
            w, normed = self.w, self.norm(x, 0)
            q, k, v = ((normed @ w[name]).unflatten(-1, (-1, width // heads)).transpose(1, 2) for name in "qkv")
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            x = x + mixed.transpose(1, 2).flatten(2) @ w["o"]
            return x + functional.gelu(self.norm(x, 1) @ w["up"], approximate="tanh") @ w["down"]

    return Block().to(getattr(torch, dtype)).eval()
