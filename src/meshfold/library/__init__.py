"""Built-in kernels, written in the DSL. They accumulate in f32."""

from meshfold.library.attention import attention, decode, paged_decode
from meshfold.library.images import avg_pool2d, conv2d, max_pool2d
from meshfold.library.mamba import chunk_scan
from meshfold.library.matmul import matmul
from meshfold.library.rows import layer_norm, rms_norm, softmax
from meshfold.library.tokens import embedding, rope, swiglu

KERNELS = {
    "matmul": matmul,
    "softmax": softmax,
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "attention": attention,
    "decode": decode,
    "paged_decode": paged_decode,
    "swiglu": swiglu,
    "rope": rope,
    "embedding": embedding,
    "conv2d": conv2d,
    "max_pool2d": max_pool2d,
    "avg_pool2d": avg_pool2d,
    "chunk_scan": chunk_scan,
}
