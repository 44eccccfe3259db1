"""Conventions that the library's kernels share."""

from meshfold.dtypes import DType, as_dtype, bf16, fp8, i8, i32
from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import TensorRef

LOWEST = -1e38
"""Where a running maximum starts. It is finite, so that a block of nothing but -inf does no harm."""


def result_type(first: TensorRef, out_dtype: object = None) -> DType:
    if out_dtype:
        return as_dtype(out_dtype)
    return {fp8: bf16, i8: i32}.get(first.dtype, first.dtype)


def require_floats(*tensors: TensorRef) -> None:
    for tensor in tensors:
        mf.require(tensor.dtype.is_float, f"{tensor.name} is {tensor}, and this kernel takes floats. Pass bf16 or f32.")
