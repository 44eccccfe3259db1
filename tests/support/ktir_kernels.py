"""KTIR kernels, each with NumPy's version of it, which changes the tensors that it is given.

On small integers their arithmetic is exact, so results must be equal.
"""

import numpy as np

from support.ktir import Text, all_reduce, box

KERNELS = {}


def kernel(function):
    KERNELS[function.__name__] = function
    return function


@kernel
def product_with_a_carried_sum():
    text = Text("a b c", grid=(2, 3)).view("a", (8, 32)).view("b", (32, 24)).view("c", (8, 24))
    text.add("""
        %i, %j = ktdp.get_compute_tile_id : index, index
        %row = arith.muli %i, %c4 : index
        %column = affine.apply affine_map<(d0) -> (d0 * 8)>(%j)
        %zero = arith.constant dense<0.0> : T<4x8>
        %sum = scf.for %k = %c0 to %c32 step %c16 iter_args(%so_far = %zero) -> (T<4x8>) {""")
    text.load("left", "a", "%row, %k", (4, 16)).load("right", "b", "%k, %column", (16, 8))
    text.add("""
          %next = linalg.matmul ins(%left, %right : T<4x16>, T<16x8>) outs(%so_far : T<4x8>) -> T<4x8>
          scf.yield %next : T<4x8>
        }""").store("sum", "c", "%row, %column", (4, 8))
    return text, lambda a, b, c: np.copyto(c, a @ b)


@kernel
def tiles_with_sets_and_orders():
    text = Text("x flipped strided lower").view("x", (8, 8)).view("flipped", (6, 4)).view("strided", (3, 4))
    text.load("t", "x", "%c1, %c2", (6, 4), points=box((4, 6)), order="d1, d0").store("t", "flipped", "0, 0", (6, 4))
    every_other = "affine_set<(d0, d1) : (d0 >= 2, d0 <= 4, d1 >= 1, d1 <= 7, (d1 - 1) mod 2 == 0)>"
    text.load("s", "x", "0, 0", (3, 4), points=every_other).store("s", "strided", "0, 0", (3, 4))
    triangle = "affine_set<(d0, d1) : (d0 >= 0, d0 <= 7, d1 >= 0, d0 - d1 >= 0)>"
    text.view("lower", (8, 8)).load("l", "x", "0, 0", (8, 8)).store("l", "lower", "0, 0", (8, 8), points=triangle)

    def expected(x, flipped, strided, lower):
        flipped[:], strided[:] = x[1:5, 2:8].T, x[2:5, 1::2]
        np.copyto(lower, x, where=np.tri(8, dtype=bool))

    return text, expected


@kernel
def tiles_that_overhang():
    text = Text("x y", grid=(3,)).view("x", (5, 6)).view("y", (7, 7))
    text.add("%id = ktdp.get_compute_tile_id : index").load("t", "x", "%id * 3 - 1, 0", (3, 8))
    text.store("t", "y", "%id * 3, 0", (3, 8))
    return text, lambda x, y: np.copyto(y, np.pad(x, [(1, 1), (0, 1)]))


@kernel
def reshapes_and_slices():
    text = Text("x y").view("x", (2, 3, 4)).view("y", (4, 5)).load("t", "x", "0, 0, 0", (2, 3, 4))
    text.add("""
        %rows = tensor.collapse_shape %t [[0, 1], [2]] : T<2x3x4> into T<6x4>
        %shape = tensor.empty() : T<4x6>
        %turned = linalg.transpose ins(%rows : T<6x4>) outs(%shape : T<4x6>) permutation = [1, 0]
        %part = tensor.extract_slice %turned[0, 1] [4, 5] [1, 1] : T<4x6> to T<4x5>
        %one = tensor.extract %t[%c1, %c2, %c3] : T<2x3x4>
        %patch = tensor.splat %one : T<2x2>
        %patched = tensor.insert_slice %patch into %part[1, 0] [2, 2] [1, 3] : T<2x2> into T<4x5>
        %listed = arith.constant dense<[1.0, 2.0, 3.0, -4.0]> : T<4>
        %wide = linalg.broadcast ins(%listed : T<4>) outs(%part : T<4x5>) dimensions = [1]
        %scaled = linalg.mul ins(%patched, %wide : T<4x5>, T<4x5>) outs(%part : T<4x5>) -> T<4x5>
    """).store("scaled", "y", "0, 0", (4, 5))

    def expected(x, y):
        y[:] = x.reshape(6, 4).T[:, 1:]
        y[1:3, ::3] = x[1, 2, 3]
        y *= np.array([1, 2, 3, -4], np.float32)[:, None]

    return text, expected


@kernel
def generic_with_indices_and_a_reduction():
    text = Text("x w y").view("x", (6, 9)).view("w", (3,)).view("y", (6, 7))
    text.load("t", "x", "0, 0", (6, 9)).load("taps", "w", "0", (3,)).load("old", "y", "0, 0", (6, 7))
    text.add("""
        %sum = linalg.generic {
            indexing_maps = [affine_map<(i, j, k) -> (i, j + k)>, affine_map<(i, j, k) -> (k)>,
                             affine_map<(i, j, k) -> (i, j)>],
            iterator_types = ["parallel", "parallel", "reduction"]}
            ins(%t, %taps : T<6x9>, T<3>) outs(%old : T<6x7>) {
          ^bb0(%a: f32, %b: f32, %so_far: f32):
            %i = linalg.index 0 : index
            %k = linalg.index 2 : index
            %counts = arith.cmpi ule, %k, %i : index
            %none = arith.constant 0.0 : f32
            %product = arith.mulf %a, %b : f32
            %term = arith.select %counts, %product, %none : f32
            %next = arith.addf %term, %so_far : f32
            linalg.yield %next : f32
        } -> T<6x7>""").store("sum", "y", "0, 0", (6, 7))

    def expected(x, w, y):
        for k in range(3):
            y[k:] += x[k:, k : k + 7] * w[k]

    return text, expected


@kernel
def a_reduction_between_programs():
    text = Text("x y", grid=(2, 3)).view("x", (6, 8)).view("y", (2, 8))
    text.add("%group, %rank = ktdp.get_compute_tile_id : index, index")
    text.load("mine", "x", "%rank * 2 + %group, 0", (1, 8))
    text.add(all_reduce("top", "mine", "1x8", "(i - g) mod 2 == 0", 2, "arith.maximumf"))
    text.add("%writes = arith.cmpi eq, %rank, %c1 : index\nscf.if %writes {").store("top", "y", "%group, 0", (1, 8))
    return text.add("}"), lambda x, y: np.copyto(y, x.reshape(3, 2, 8).max(0))


@kernel
def a_distributed_view():
    text = Text("top y").add("%bottom = arith.constant 4096 : index").view("top", (3, 8)).view("y", (7, 8))
    text.view("bottom", (4, 8), strides=(1, 4), corner=(3, 0)).views["all"] = "memref<7x8xf32>"
    text.add("""%all_view = ktdp.construct_distributed_memory_view
        (%top_view, %bottom_view : memref<3x8xf32>, memref<4x8xf32>) : memref<7x8xf32>""")
    text.load("t", "all", "0, 0", (7, 8)).store("t", "y", "0, 0", (7, 8))
    return text, lambda top, y, bottom: np.copyto(y, np.vstack([top, bottom.T]))


@kernel
def an_indirect_view():
    text = Text("pages table y", grid=(2,)).view("pages", (5, 4, 8)).view("table", (2, 3), "i32").view("y", (2, 12, 8))
    text.add(f"""
        %id = ktdp.get_compute_tile_id : index
        %where = ktdp.construct_indirect_access_tile intermediate_variables(%b, %n, %d)
            %pages_view[ind(%table_view[%id + %b, %n floordiv 4]), (%n mod 4), (%d)]
            {{variables_space_set = {box((1, 12, 8))}, variables_space_order = affine_map<(a, b, c) -> (a, b, c)>}}
            : memref<5x4x8xf32>, memref<2x3xi32> -> !ktdp.access_tile<1x12x8xindex>
        %t = ktdp.load %where : <1x12x8xindex> -> T<1x12x8>""").store("t", "y", "%id, 0, 0", (1, 12, 8))
    return text, lambda pages, table, y: np.copyto(y, pages[table].reshape(y.shape))


def _doubles(text, source, at, target, to, shape):
    number, kind = len(text.lines), "x".join(map(str, shape))
    text.load(f"t{number}", source, at, shape).add(f"%u{number} = arith.addf %t{number}, %t{number} : T<{kind}>")
    return text.store(f"u{number}", target, to, shape)


@kernel
def a_stored_tile_is_loaded_again():
    text = _doubles(
        Text("x y z").view("x", (4, 8)).view("y", (4, 8)).view("z", (4, 8)), "x", "0, 0", "y", "0, 0", (4, 8)
    )
    _doubles(text.add("scf.for %unused = %c0 to %c3 step %c1 {"), "y", "0, 0", "z", "0, 0", (4, 8)).add("}")
    return text, lambda x, y, z: (np.copyto(y, 2 * x), np.copyto(z, 4 * x))


@kernel
def another_tile_of_a_stored_tensor_is_loaded():
    text = _doubles(
        Text("x y z").view("x", (4, 8)).view("y", (5, 8)).view("z", (4, 8)), "x", "0, 0", "y", "0, 0", (4, 8)
    )
    _doubles(text, "y", "1, 0", "z", "0, 0", (4, 8))
    return text, lambda x, y, z: (np.copyto(y[:4], 2 * x), np.copyto(z, 2 * y[1:]))


@kernel
def a_load_is_used_after_its_tensor_has_changed():
    text = Text("x y z").view("x", (4, 8)).view("y", (4, 8)).view("z", (4, 8)).load("old", "x", "0, 0", (4, 8))
    _doubles(_doubles(text, "y", "0, 0", "x", "0, 0", (4, 8)), "x", "1, 0", "y", "0, 0", (2, 8))

    def expected(x, y, z):
        z[:], x[:] = x, 2 * y
        y[:2] = 2 * x[1:3]

    return text.store("old", "z", "0, 0", (4, 8)), expected


@kernel
def each_step_loads_what_the_last_stored():
    text = Text("x").view("x", (5, 8)).add("scf.for %i = %c0 to %c4 step %c1 {")
    _doubles(text, "x", "%i, 0", "x", "%i + 1, 0", (1, 8)).add("}")
    return text, lambda x: np.copyto(x, x[0] * 2 ** np.arange(5, dtype=np.float32)[:, None])


@kernel
def each_step_updates_one_tile():
    text = Text("x").view("x", (2, 8)).add("scf.for %i = %c0 to %c3 step %c1 {")
    return _doubles(text, "x", "0, 0", "x", "0, 0", (2, 8)).add("}"), lambda x: np.copyto(x, 8 * x)


@kernel
def later_steps_overwrite_earlier_ones():
    text = Text("x y").view("x", (8, 8)).view("y", (5, 8)).add("scf.for %i = %c0 to %c4 step %c1 {")
    _doubles(text, "x", "%i * 2, 0", "y", "%i, 0", (2, 8)).add("}")
    return text, lambda x, y: np.copyto(y, 2 * x[[0, 2, 4, 6, 7]])


@kernel
def loops_of_differing_length_and_a_branch():
    text = Text("x y", grid=(4,)).view("x", (4, 8)).view("y", (4, 8))
    text.add("""
        %id = ktdp.get_compute_tile_id : index
        %zero = arith.constant dense<0.0> : T<1x8>
        %found:2 = scf.for %i = %c0 to %id step %c1 iter_args(%sum = %zero, %last = %zero) -> (T<1x8>, T<1x8>) {""")
    text.load("t", "x", "%i, 0", (1, 8)).add("""
          %more = arith.addf %sum, %t : T<1x8>
          scf.yield %more, %sum : T<1x8>, T<1x8>
        }
        %is_last = arith.cmpi eq, %id, %c3 : index
        %chosen = scf.if %is_last -> (T<1x8>) {
          scf.yield %found#1 : T<1x8>
        } else {
          scf.yield %found#0 : T<1x8>
        }""").store("chosen", "y", "%id, 0", (1, 8))
    return text, lambda x, y: np.copyto(y, np.stack([x[:end].sum(0) for end in (0, 1, 2, 2)]))


@kernel
def a_slice_moves_with_a_loop():
    text = Text("x y").view("x", (4, 8)).view("y", (1, 8)).load("t", "x", "0, 0", (4, 8))
    text.add("""
        %zero = arith.constant dense<0.0> : T<1x8>
        %folded = scf.for %i = %c0 to %c4 step %c1 iter_args(%so_far = %zero) -> (T<1x8>) {
          %row = tensor.extract_slice %t[%i, 0] [1, 8] [1, 1] : T<4x8> to T<1x8>
          %next = arith.subf %row, %so_far : T<1x8>
          scf.yield %next : T<1x8>
        }""").store("folded", "y", "0, 0", (1, 8))
    return text, lambda x, y: np.copyto(y, x[3] - x[2] + x[1] - x[0])


@kernel
def a_carried_value_that_is_the_same_along_a_reduced_axis():
    text = Text("x y").view("x", (3, 4)).view("y", (4,))
    text.add("""
        %zero = arith.constant dense<0.0> : T<4x2>
        %sum = scf.for %i = %c0 to %c3 step %c1 iter_args(%so_far = %zero) -> (T<4x2>) {""")
    text.load("t", "x", "%i, 0", (1, 4)).add("""
          %row = tensor.collapse_shape %t [[0, 1]] : T<1x4> into T<4>
          %twice = linalg.broadcast ins(%row : T<4>) outs(%zero : T<4x2>) dimensions = [1]
          %next = arith.addf %so_far, %twice : T<4x2>
          scf.yield %next : T<4x2>
        }
        %none = arith.constant dense<0.0> : T<4>
        %total = linalg.reduce { arith.addf } ins(%sum : T<4x2>) outs(%none : T<4>) dimensions = [1]""")
    return text.store("total", "y", "0", (4,)), lambda x, y: np.copyto(y, 2 * x.sum(0))


@kernel
def a_square_reduced_along_each_side():
    text = Text("x y").view("x", (4, 4)).view("y", (4,))
    text.load("t", "x", "0, 0", (4, 4)).add("""
        %none = arith.constant dense<0.0> : T<4>
        %down = linalg.reduce { arith.addf } ins(%t : T<4x4>) outs(%none : T<4>) dimensions = [0]
        %across = linalg.reduce { arith.addf } ins(%t : T<4x4>) outs(%none : T<4>) dimensions = [1]
        %both = arith.subf %down, %across : T<4>""")
    return text.store("both", "y", "0", (4,)), lambda x, y: np.copyto(y, x.sum(0) - x.sum(1))
