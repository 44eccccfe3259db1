"""Conventions that the library's kernels share."""

from meshfold.dtypes import DType, as_dtype, bf16, fp8, i8, i32, u8
from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import TensorRef

LOWEST = -1e38
"""Where a running maximum starts. It is finite, so that a block of nothing but -inf does no harm."""


def result_type(first: TensorRef, out_dtype: object = None) -> DType:
    if out_dtype:
        return as_dtype(out_dtype)
    return {fp8: bf16, i8: i32, u8: i32}.get(first.dtype, first.dtype)


def product_type(left: TensorRef, right: TensorRef, bias: TensorRef | None, out_dtype: object = None) -> DType:
    """It follows the first of these that has floats, as integers would cut the result."""
    floats = (each for each in (left, right, bias) if each is not None and each.dtype.is_float)
    return result_type(next(floats, left), out_dtype)


def sum_type(left: TensorRef, right: TensorRef) -> str:
    """In which their products are added up."""
    return "f32" if left.dtype.is_float or right.dtype.is_float else "i32"


def require_floats(*tensors: TensorRef) -> None:
    for tensor in tensors:
        mf.require(tensor.dtype.is_float, f"{tensor.name} is {tensor}, and this kernel takes floats. Pass bf16 or f32.")


def require_integers(*tensors: TensorRef) -> None:
    for tensor in tensors:
        mf.require(tensor.dtype.is_integer, f"{tensor.name} is {tensor}, and holds positions. Pass i32 or i64.")


def as_rows(x: TensorRef) -> TensorRef:
    require_floats(x)
    mf.require(x.ndim >= 1, f"{x.name} is a scalar, and this kernel works along a last dimension.")
    return x.reshape(-1, x.shape[-1])


def as_vector(given: TensorRef | None, size: int, owner: str) -> TensorRef | None:
    """An optional argument with a value for each of the columns of `owner`."""
    if given is None:
        return None
    message = f"{given.name} is {given}, but {owner} has {size} columns. Pass {size} values."
    mf.require(given.shape[-1:] == (size,) and given.shape[:-1] in ((), (1,)), message)
    return given.reshape(size)
