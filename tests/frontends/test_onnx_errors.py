"""A file that is not sound is refused by its node, and a fault in an importer is never taken for one."""

import pytest
from support.graphs import saved

import meshfold as mf
from meshfold.frontends.graph import layers


def compiled(folder, body):
    return mf.compile(saved(folder, "float[1,2,4,4] x", "float[] y", body), target="cpu", tune=False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("n = Constant<value = int64[1] {2}>() y = Tile(x, n)", r"Tile_1 \(Tile\): it is not sound ONNX: .*'Repeats'"),
        ('y = Concat<axis = 0>(x, "")', "it leaves out an input that it needs"),
        ("y = MaxPool<kernel_shape = [2, 2], strides = [0, 1]>(x)", r"strides of \(0, 1\).* cannot slide over"),
        ('p = Constant<value = int64[8] {0,0,0,0,0,0,0,1}>() y = Pad<mode = "echo">(x, p)', "its mode is echo"),
        ("y = Relu(z)", "one of its inputs is the output of no earlier node"),
    ],
)
def test_a_node_that_is_not_sound(body, message, tmp_path):
    with pytest.raises(mf.Error, match=message):
        compiled(tmp_path, body)


def test_a_fault_in_a_handler_is_no_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "softmax", lambda *_: [][0])
    with pytest.raises(IndexError, match="While importing the node Softmax_0"):
        compiled(tmp_path, "y = Softmax(x)")
