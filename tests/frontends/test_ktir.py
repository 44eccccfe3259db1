"""KTIR files compute what NumPy does, or are refused with their place."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.cases import normal, softmax
from support.dfir import execute
from support.ktir import Text, all_reduce, interpreted
from support.ktir_kernels import KERNELS
from support.mutations import mutants
from support.runs import examples

import meshfold as mf
from meshfold.driver.sources import open_function
from meshfold.machine.load import load_machine

SPYRE = {"target": "spyre", "set": {"chip.array.shape": [2, 1], "chip.memory.banks": [[0, 0]]}, "tune": False}
MACHINE = load_machine(SPYRE["target"], SPYRE["set"])
SOFTMAX = "examples/spyre/softmax.mlir"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "kernel.mlir").write_text(str(text))
        return path

    return save


def kernels_of(path, **scalars):
    source = open_function(path)
    return [launch.kernel for launch in source.to_module(source.bind((), scalars)).launches]


def small_integers(path):
    random = np.random.default_rng(0)
    tensors = open_function(path).function.tensors_for({})
    return {
        name: random.integers(-3 * t.dtype.is_float, 5, t.shape).astype(t.dtype.numpy) for name, t in tensors.items()
    }


def copies(arrays):
    return {name: array.copy() for name, array in arrays.items()}


def simulated_and_emitted(compiled, arrays, folder, slow=None):
    """What the simulator makes of some arrays, and what the emitted Dataflow IR does."""
    compiled(**(simulated := copies(arrays)))
    compiled.emit("dfir", folder)
    execute(folder, MACHINE, emitted := copies(arrays), slow=slow)
    return simulated, emitted


@pytest.mark.parametrize("name", KERNELS)
def test_values(name, saved, tmp_path):
    text, reference = KERNELS[name]()
    arrays = small_integers(path := saved(text))
    reference(**(expected := copies(arrays)))
    compiled = mf.compile(path, **arrays, **SPYRE)
    if name == "an_indirect_view":
        with pytest.raises(mf.Error, match=r"kernel\.mlir:\d+: Dataflow IR cannot express the lookup in table"):
            compiled.emit("dfir", tmp_path / "out")
        np.testing.assert_array_equal(compiled(**arrays), expected["y"])
        return
    for results in simulated_and_emitted(compiled, arrays, tmp_path / "out", slow="MNISU"):
        np.testing.assert_equal(results, expected)


@pytest.mark.parametrize("target", ["wormhole", "cpu"])
def test_other_targets(target):
    x = normal((128, 256), "f16")
    y = mf.compile(SOFTMAX, x, rows=99, target=target, tune=False)(x)
    np.testing.assert_allclose(y[:99], softmax(x[:99].astype(np.float64)), rtol=2.0**-10, atol=2.0**-24)
    assert not y[99:].any()


def test_blocks_and_the_grid_are_freed(saved):
    (product,) = kernels_of(saved(KERNELS["product_with_a_carried_sum"]()[0]))
    assert sorted((axis.extent, axis.block) for axis in product.axes.values()) == [(8, 0), (24, 0), (32, 0)]
    (rows,) = kernels_of(SOFTMAX, rows=99)
    assert [rows.extents[axis] for axis in rows.grid] == [99]


def test_a_launch_that_keeps_its_blocks_leaves_those_of_the_next_free(saved):
    text = Text("x y", grid=(3,)).view("x", (24,)).view("y", (3,))
    text.add("%id = ktdp.get_compute_tile_id : index\nscf.for %i = %c0 to %c2 step %c1 {")
    text.load("t", "x", "%id * 8", (8,)).add("%u = arith.addf %t, %t : T<8>").store("u", "x", "%id * 8", (8,)).add("}")
    in_order, free = kernels_of(saved(text.load("v", "x", "%id * 8", (1,)).store("v", "y", "%id", (1,))))
    assert in_order.signature.data.ordered
    assert [(axis.extent, axis.block) for axis in free.axes.values()] == [(3, 0)]


def test_work_is_fused_until_it_needs_memory(saved):
    (fused,) = kernels_of(saved(KERNELS["a_stored_tile_is_loaded_again"]()[0]))
    assert [op.name for op in fused.accesses] == ["tile.load", "tile.store", "tile.store"]
    cut = kernels_of(saved(KERNELS["another_tile_of_a_stored_tensor_is_loaded"]()[0]))
    assert [kernel.outputs for kernel in cut] == [["y"], ["z"]]


def test_views_on_one_base_are_one_tensor_and_scratchpad_views_stay_there(saved):
    text = Text("x").add("%base = arith.constant 512 : index\n%half = arith.addi %base, %c32 : index")
    text.view("x", (4, 8)).view("base", (4, 8), space="ct_local").view("half", (4, 8), space="ct_local")
    text.load("t", "x", "0, 0", (4, 8)).store("t", "half", "0, 0", (4, 8))
    compiled = mf.compile(path := saved(text), **SPYRE)
    assert {name: placement.memory for name, placement in compiled.plan.tensors.items()} == {"x": "DDR", "base": "L1"}
    np.testing.assert_array_equal(compiled(x := normal((4, 8), "f32")), np.vstack([0 * x, x]))
    assert mf.compile(path, layout={"base": "dram"}, **SPYRE).plan.tensors["base"].memory == "DDR"


def test_each_program_has_a_scratchpad_of_its_own(saved):
    text = Text("x y", grid=(3,)).add("%own = arith.constant 0 : index\n%id = ktdp.get_compute_tile_id : index")
    text.view("x", (6, 8)).view("y", (3, 8)).view("own", (2, 8), space="ct_local")
    text.load("t", "x", "%id * 2, 0", (2, 8)).store("t", "own", "0, 0", (2, 8))
    path = saved(text.load("u", "own", "1, 0", (1, 8)).store("u", "y", "%id, 0", (1, 8)))
    y, own = mf.compile(path, x := normal((6, 8), "f32"), own=mf.Tensor((3, 2, 8), "f32"), **SPYRE)(
        x, own=np.zeros((3, 2, 8), np.float32)
    )
    np.testing.assert_equal((y, own), (x[1::2], x.reshape(3, 2, 8)))


def test_every_program_gets_a_reduced_value(saved, tmp_path):
    """torch-spyre issue 2868: RMSNorm of one row on four cores, whose sum stayed on one of them."""
    text = Text("x y", grid=(4,), element="f16").view("x", (1, 1, 4096)).view("y", (1, 1, 4096))
    text.add("%id = ktdp.get_compute_tile_id : index").load("t", "x", "0, 0, %id * 1024", (1, 1, 1024))
    text.add("""
        %squares = arith.mulf %t, %t : T<1x1x1024>
        %zero = arith.constant dense<0.0> : T<1x1>
        %part = linalg.reduce { arith.addf } ins(%squares : T<1x1x1024>) outs(%zero : T<1x1>) dimensions = [2]""")
    text.add(all_reduce("sum", "part", "1x1", "i >= 0, i <= 3", 1)).add("""
        %count = arith.constant dense<4096.0> : T<1x1>
        %mean = arith.divf %sum, %count : T<1x1>
        %scale = math.rsqrt %mean : T<1x1>
        %scales = linalg.broadcast ins(%scale : T<1x1>) outs(%t : T<1x1x1024>) dimensions = [2]
        %result = arith.mulf %t, %scales : T<1x1x1024>""").store("result", "y", "0, 0, %id * 1024", (1, 1, 1024))
    x = normal((1, 1, 4096), "f16") * np.repeat(np.float16([0.25, 0.5, 1, 2]), 1024)
    arrays, exact, four = (
        {"x": x, "y": np.zeros_like(x)},
        x.astype(np.float64),
        SPYRE["set"] | {"chip.array.shape": [4, 1]},
    )
    (kernel,) = kernels_of(path := saved(text))
    compiled = mf.compile(path, **arrays, target="spyre", set=four, pin={"fold": f"{kernel.grid[0]}:4"})
    for results in simulated_and_emitted(compiled, arrays, tmp_path / "out"):
        # Three roundings under the root, which halves them, then two more.
        np.testing.assert_allclose(results["y"], exact / np.sqrt((exact**2).mean()), rtol=3.5 * 2.0**-11, atol=2.0**-24)


def test_a_chunked_sum_waits_for_its_accumulator(saved, tmp_path):
    """dataflow-scheduler pull request 101: the dependence between chunks was missed when the store stage lagged."""
    text = Text("x y", element="f16").view("x", (2, 4096)).view("y", (2,)).load("t", "x", "0, 0", (2, 4096))
    text.add("""
        %zero = arith.constant dense<0.0> : T<2>
        %sums = linalg.reduce { arith.addf } ins(%t : T<2x4096>) outs(%zero : T<2>) dimensions = [1]""")
    (kernel,) = kernels_of(path := saved(text.store("sums", "y", "0", (2,))))
    arrays = {"x": (np.arange(8192).reshape(2, 4096) // 1024 % 7 / 8).astype(np.float16), "y": np.zeros(2, np.float16)}
    compiled = mf.compile(path, **arrays, pin={"fold": "", f"blocks.{kernel.loop_axes[0]}": 1024}, **SPYRE)
    for results in simulated_and_emitted(compiled, arrays, tmp_path / "out", slow="L1SU"):
        np.testing.assert_array_equal(results["y"], arrays["x"].sum(1, np.float64))


def test_a_window_is_copied_between_different_strides(saved, tmp_path):
    """dataflow-scheduler pull request 104."""
    text = Text("x y", element="f16").view("x", (4, 256)).view("y", (4, 64))
    path = saved(text.load("t", "x", "0, 64", (4, 64)).store("t", "y", "0, 0", (4, 64)))
    arrays = {"x": np.arange(1024, dtype=np.float16).reshape(4, 256), "y": np.zeros((4, 64), np.float16)}
    for results in simulated_and_emitted(
        mf.compile(path, **arrays, pin={"fold": ""}, **SPYRE), arrays, tmp_path / "out"
    ):
        np.testing.assert_array_equal(results["y"], arrays["x"][:, 64:128])


def test_hexadecimal_floats_are_bits_and_narrowing_rounds(saved, tmp_path):
    """ktir-cpu pull request 20."""
    text = Text("x top back", element="f16").view("x", (3, 70)).view("top", (3,)).view("back", (3,), "f32")
    text.load("t", "x", "0, 0", (3, 70)).add("""
        %lowest = arith.constant dense<0xFC00> : T<3>
        %most = linalg.reduce { arith.maxnumf } ins(%t : T<3x70>) outs(%lowest : T<3>) dimensions = [1]
        %wide = arith.extf %most : T<3> to tensor<3xf32>
        %tenth = arith.constant dense<0.1> : tensor<3xf32>
        %scaled = arith.mulf %wide, %tenth : tensor<3xf32>
        %narrow = arith.truncf %scaled : tensor<3xf32> to T<3>
        %again = arith.extf %narrow : T<3> to tensor<3xf32>""")
    path = saved(text.store("narrow", "top", "0", (3,)).store("again", "back", "0", (3,)))
    arrays = {"x": -1 - abs(normal((3, 70), "f16")), "top": np.zeros(3, np.float16), "back": np.zeros(3, np.float32)}
    expected = (arrays["x"].max(1).astype(np.float32) * np.float32(0.1)).astype(np.float16)
    for results in simulated_and_emitted(mf.compile(path, **arrays, **SPYRE), arrays, tmp_path / "out"):
        np.testing.assert_array_equal([results["top"], results["back"]], [expected, expected])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("math.exp", "math.expo", "29:16: unknown operation 'math.expo'. Did you mean 'math.exp'"),
        ("%weights, %totals", "%weights, %totls", "32:36: %totls is not defined here"),
        ("subf %scores, %tops", "subf %scores, %top", "28:14: arith.subf cannot make f32 of 1x256xf32 and 1xf32"),
        ("-> tensor<1x256xf16>", "-> tensor<2x256xf16>", "23:15: ktdp.load gives 1x256xf16 here"),
        ("{ arith.addf }", "{ arith.subf }", "30:14: linalg.reduce combines by a sum"),
        ("%y_view[%row, %c0]", "%y_view[%c0, %c0]", "37: every position along i writes the same elements of y"),
        ("%y_view[%row, %c0]", "%y_view[%row, 256]", "35:15: this tile lies wholly outside its view"),
        ("math.exp", '"math.exp"', "29:16: this operation is in generic form"),
    ],
)
def test_refusals(old, new, message, saved):
    with pytest.raises(mf.Error, match=re.escape(f"kernel.mlir:{message}")):
        kernels_of(saved(Path(SOFTMAX).read_text().replace(old, new)), rows=100)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs the value of the argument rows. Give it, as in -i rows=1"),
        ({"rows": 1.5}, "rows is 1.5, which is no index"),
        (
            {"rows": 8, "x": mf.Tensor((64, 256), "f16")},
            "x is 64x256:f16, but its views make it the tensor 128x256:f16",
        ),
        ({"rows": 8, "x": mf.Tensor((128, 256), "f32")}, "x is 128x256:f32, but"),
    ],
)
def test_wrong_arguments(given, message):
    with pytest.raises(mf.Error, match=re.escape(message)):
        kernels_of(SOFTMAX, **given)


def test_an_argument_that_moves_only_some_tiles_of_a_tensor_is_asked_for(saved):
    text = Text("x y first").view("x", (16,)).view("y", (8,))
    text.load("a", "x", "0", (8,)).load("b", "x", "%first", (8,)).add("%sum = arith.addf %a, %b : T<8>")
    with pytest.raises(mf.Error, match="needs the value of the argument first"):
        kernels_of(saved(text.store("sum", "y", "0", (8,))))


def test_a_loop_counts_in_the_type_of_its_bounds(tmp_path):
    text = Text("x y").view("x", (8,)).view("y", (8,))
    text.add("""
        %one = arith.constant 1 : i32
        %two = arith.constant 2 : i32
        %four = arith.constant 4 : i32
        scf.for %once = %one to %two step %one : i32 {
          %first = arith.muli %once, %one : i32
          scf.for %i = %first to %four step %one : i32 {
            %twice = arith.muli %i, %two : i32
            %at = arith.index_cast %twice : i32 to index""")
    text.load("t", "x", "%at", (2,)).store("t", "y", "%at - 2", (2,)).add("}\n}")
    assert interpreted(text, tmp_path, x=np.arange(8, dtype=np.float32))["y"].tolist() == [2, 3, 4, 5, 6, 7, 0, 0]


@pytest.mark.parametrize(("division", "expected"), [("divui", 2), ("remui", 1), ("ceildivui", 3)])
def test_an_unsigned_division_needs_an_operand_that_is_not_negative(division, expected, saved):
    text = (
        Text("y n:i32")
        .view("y", (1,), "i32")
        .add(f"""
        %three = arith.constant 3 : i32
        %divided = arith.{division} %n, %three : i32
        %t = tensor.splat %divided : tensor<1xi32>""")
        .store("t", "y", "0", (1,))
    )
    assert mf.compile(saved(text), n=7, **SPYRE)() == expected
    with pytest.raises(mf.Error, match="plainly are not negative"):
        kernels_of(saved(text), n=-7)


def test_an_i1_is_0_or_1_and_has_no_signed_order(saved):
    text = (
        Text("y flag:i1 least:i8")
        .view("y", (1,), "i8")
        .add("""
        %false = arith.constant false
        %test = arith.cmpi ugt, %flag, %false : i1
        %zero = arith.constant 0 : i8
        %chosen = arith.select %test, %least, %zero : i8
        %t = tensor.splat %chosen : tensor<1xi8>""")
        .store("t", "y", "0", (1,))
    )
    assert mf.compile(saved(text), flag=True, least=-128, **SPYRE)() == -128
    with pytest.raises(mf.Error, match="flag is 2, which is no i1"):
        kernels_of(saved(text), flag=2, least=0)
    with pytest.raises(mf.Error, match=r"arith\.cmpi cannot make"):
        kernels_of(saved(str(text).replace("ugt", "sgt")), flag=1, least=0)


@pytest.mark.parametrize("name", KERNELS)
def test_damaged_files_are_read_or_refused_with_their_place(name, saved):
    for mutant in mutants(str(KERNELS[name]()[0]), examples(12)):
        try:
            kernels_of(path := saved(mutant))
        except mf.Error as error:
            assert re.match(rf"{re.escape(str(path))}:\d+:", str(error)), error
