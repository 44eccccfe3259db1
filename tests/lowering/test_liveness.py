from meshfold.dtypes import f32
from meshfold.ir import flow, tile
from meshfold.ir.expr import FALSE, TRUE
from meshfold.lowering.liveness import Interference


def copy(source, target, accumulate=FALSE):
    unpack = flow.UnpackOp(flow.Slot(source), tile.tile_type("n", f32))
    return flow.ComputeOp((), [unpack, flow.PackOp(unpack.result, flow.Slot(target), accumulate)])


def interference_of(*body):
    return Interference(flow.Program("test", flow.Options(), body), lambda op, live: live)


def test_only_buffers_that_are_needed_at_once_interfere():
    found = interference_of(copy("x", "a"), copy("a", "b"), copy("b", "c"), copy("a", "y"), copy("y", "z"))
    assert found.neighbours == {"a": {"b", "c"}, "b": {"a"}, "c": {"a"}}


def test_what_a_loop_reads_lives_through_all_of_its_steps():
    def step():
        return copy("a", "b"), copy("b", "c")

    assert not interference_of(*step()).neighbours["a"]
    assert interference_of(flow.ForOp("k", 4, step())).neighbours["a"] == {"b", "c"}


def test_an_accumulation_needs_what_its_target_held():
    def neighbours(accumulate):
        return interference_of(copy("x", "sum"), copy("y", "term"), copy("term", "sum", accumulate)).neighbours

    assert "term" in neighbours(TRUE)["sum"]
    assert "term" not in neighbours(FALSE)["sum"]


def test_a_joined_buffer_takes_on_the_others_neighbours():
    found = interference_of(copy("x", "a"), copy("a", "b"), copy("a", "c"))
    found.join("c", "b")
    assert found.neighbours["c"] == {"a"} and "c" in found.neighbours["a"]
