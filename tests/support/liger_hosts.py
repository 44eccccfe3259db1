"""Liger's kernels as installed, behind host functions that meshfold can be pointed at."""

import torch  # noqa: F401  A host function gets torch tensors if its module imports torch.
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction


def rms_norm(x, weight):
    return LigerRMSNormFunction.apply(x, weight, 1e-6)


def swiglu(gate, up):
    return LigerSiLUMulFunction.apply(gate, up)
