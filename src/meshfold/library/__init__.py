"""Built-in kernels, written in the DSL. They accumulate in f32."""

from meshfold.library.attention import attention, decode
from meshfold.library.matmul import matmul
from meshfold.library.rows import rms_norm, softmax

KERNELS = {"matmul": matmul, "softmax": softmax, "rms_norm": rms_norm, "attention": attention, "decode": decode}
