import numpy as np
import pytest
from support.cases import normal

import meshfold as mf
from meshfold.dtypes import DTYPES, as_dtype, bfp4, bfp8


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_bytes_hold_exactly_the_rounded_values(dtype):
    values = dtype.round(normal((32, 32), "f32") * 9)
    raw = dtype.encode(values)
    assert len(raw) == dtype.nbytes(1024)
    np.testing.assert_array_equal(dtype.decode(raw, (32, 32)), values)


def test_block_float_tiles_have_the_published_sizes():
    assert (bfp8.nbytes(1024), bfp4.nbytes(1024)) == (1088, 576)


def test_sixteen_neighbours_share_an_exponent():
    row = np.array([100.3, 0.4, -2.6, 7.0] + [0] * 12 + [0.4], np.float32)
    np.testing.assert_array_equal(bfp8.round(row)[[0, 1, 2, 3, 16]], [100, 0, -3, 7, 102 / 256])
    np.testing.assert_array_equal(bfp4.round(row)[[0, 1, 2, 3, 16]], [96, 0, 0, 0, 6 / 16])


def test_common_spellings():
    assert {as_dtype(name).name for name in ("BF16", "bfloat16", "torch.bfloat16")} == {"bf16"}


@pytest.mark.parametrize("shape", [(5 / 2, 4), (None, 4), ("batch", 4), (np.nan,), (np.inf,), 64, "44"], ids=str)
def test_a_shape_that_is_not_whole_numbers_is_refused(shape):
    with pytest.raises(mf.Error, match="whole numbers"):
        mf.Tensor(shape, "f32")
