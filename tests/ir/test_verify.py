import pytest
from support.cases import case

from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.ir.attributes import ExprAttr
from meshfold.ir.expr_syntax import parse
from meshfold.ir.verify import verify_kernel


@pytest.mark.parametrize(
    ("stop", "message"), [("row + 1", "the axes row are not declared"), ("m % 3", "must only rise or only fall")]
)
def test_a_loops_end_must_be_monotonic_in_declared_axes(stop, message):
    kernel = case("matmul", a=(8, 8), b=(8, 8)).kernel.clone()
    next(tile.find(kernel, tile.ForOp)).stop = ExprAttr(parse(stop))
    with pytest.raises(Error, match=message):
        verify_kernel(kernel)
