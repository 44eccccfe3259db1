"""Reshapes, tile orders and result maps put each element where NumPy does."""

import re

import numpy as np
import pytest
from support.ktir import Text, box, interpreted, kernels_in, sizes

import meshfold as mf

X = np.arange(1, 33, dtype=np.float32).reshape(4, 8)
D0, D1 = np.indices(X.shape)
MOVES = {
    "3 - d0, 7 - d1": (3 - D0, 7 - D1),
    "d0, (d1 + 3) mod 8": (D0, (D1 + 3) % 8),
    "d0, (d1 + d0) mod 8": (D0, (D1 + D0) % 8),
    "d1 floordiv 4, d0 * 4 + d1 mod 4": (D1 // 4, D0 * 4 + D1 % 4),
    "d1 mod 2, d1 floordiv 2 * 4 + d0": (D1 % 2, D1 // 2 * 4 + D0),
}


def loaded(shape):
    return Text("x y").view("x", X.shape).view("y", shape).load("t", "x", "0, 0", X.shape)


def moved(places, shape):
    """Elements that none lands on are -1."""
    result = np.full(shape, -1, np.float32)
    result[places] = X
    return result


def shape_of(places):
    return tuple(int(each.max()) + 1 for each in places)


def through_result_map(results, shape, kinds='"parallel", "parallel"', last="%b = arith.mulf %a, %one : f32"):
    kind = f"tensor<{sizes(shape, 'f32')}>"
    text = loaded(shape).add(f"""
        %one = arith.constant 1.0 : f32
        %start = arith.constant dense<-1.0> : {kind}
        %r = linalg.generic {{indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> ({results})>],
            iterator_types = [{kinds}]}} ins(%t : T<4x8>) outs(%start : {kind}) {{
          ^bb0(%a: f32, %old: f32):
            {last}
            linalg.yield %b : f32
        }} -> {kind}""")
    return text.store("r", "y", ", ".join("0" * len(shape)), shape)


def through_order(order, shape):
    text = Text("x y").view("x", X.shape).view("y", shape)
    return text.load("t", "x", "0, 0", shape, points=box(X.shape), order=order).store("t", "y", "0, 0", shape)


@pytest.mark.parametrize("results", MOVES)
@pytest.mark.parametrize("write", [through_order, through_result_map])
def test_a_point_lands_at_its_image(write, results, tmp_path):
    shape = shape_of(MOVES[results])
    found = interpreted(write(results, shape), tmp_path, x=X)
    np.testing.assert_array_equal(found["y"], moved(MOVES[results], shape))


def test_a_store_takes_its_order_among_the_points_of_its_set(tmp_path):
    odd_columns = "affine_set<(d0, d1) : (d0 >= 1, d0 <= 4, d1 >= 1, d1 <= 16, (d1 - 1) mod 2 == 0)>"
    text = loaded((5, 16)).store("t", "y", "0, 0", X.shape, points=odd_columns, order="d0, -d1")
    expected = np.zeros((5, 16))
    expected[1:, 1::2] = X[:, ::-1]
    np.testing.assert_array_equal(interpreted(text, tmp_path, x=X)["y"], expected)


@pytest.mark.parametrize(
    ("results", "places", "shape"),
    [
        ("d0 * 8 + d1", (D0 * 8 + D1,), (32,)),
        ("d0, d1 floordiv 4, d1 mod 4", (D0, D1 // 4, D1 % 4), (4, 2, 4)),
        ("d0 + 1, 1, d1 * 2", (D0 + 1, 1, D1 * 2), (6, 2, 17)),
    ],
)
def test_a_result_of_another_shape_keeps_what_is_not_written(results, places, shape, tmp_path):
    found = interpreted(through_result_map(results, shape), tmp_path, x=X)
    np.testing.assert_array_equal(found["y"], moved(places, shape))


def test_sums_are_moved_too(tmp_path):
    text = through_result_map("3 - d0", (4,), '"parallel", "reduction"', "%b = arith.addf %a, %old : f32")
    np.testing.assert_array_equal(interpreted(text, tmp_path, x=X)["y"], X.sum(1)[::-1] - 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (through_order("d0, d1 floordiv 2", (4, 8)), "access_tile_order sends two points to [0, 0]"),
        (through_order("d0, 7 - d1", (4, 4)), "access_tile_order spreads 32 points over 4 x 4 places"),
        (through_order("d0 + d1, d0", (4, 8)), "access_tile_order does more than transpose"),
        (through_result_map("d0 + d1", (11,)), "result sends two points to [1]"),
        (through_result_map("d0, d0 + d1", (4, 11)), "result spreads 32 points over 4 x 11 places"),
        (through_result_map("d0 * 9 + d1", (35,)), "result must write evenly spaced elements"),
    ],
)
def test_other_maps_are_refused(text, message, tmp_path):
    with pytest.raises(mf.Error, match=rf"kernel\.mlir:\d+:\d+: .*{re.escape(message)}"):
        kernels_in(text, tmp_path)


RESHAPED = (
    loaded((2, 16))
    .add("""
    %split = arith.constant dense<[4, 2, 4]> : tensor<3xindex>
    %u = tensor.reshape %t(%split) : (T<4x8>, tensor<3xindex>) -> T<4x2x4>
    %empty = tensor.empty() : T<2x4x4>
    %v = linalg.transpose ins(%u : T<4x2x4>) outs(%empty : T<2x4x4>) permutation = [1, 2, 0]
    %joined = tensor.from_elements %c2, %c16 : tensor<2xindex>
    %w = tensor.reshape %v(%joined) : (T<2x4x4>, tensor<2xindex>) -> T<2x16>""")
    .store("w", "y", "0, 0", (2, 16))
)


def test_reshapes_round_a_transpose_divide_no_address(tmp_path):
    np.testing.assert_array_equal(interpreted(RESHAPED, tmp_path, x=X)["y"], X.T.reshape(2, 16))
    (kernel,) = kernels_in(RESHAPED, tmp_path)
    load, _ = kernel.accesses
    assert all(index.is_affine for index in load.access.data.index)


def test_a_reshape_must_agree_with_its_type(tmp_path):
    with pytest.raises(mf.Error, match=r"size 0 of tensor<2x16xf32> is 2, but %joined makes it 16"):
        kernels_in(str(RESHAPED).replace("%c2, %c16", "%c16, %c2"), tmp_path)
