"""Host functions with awkward parameters, views and mistakes."""

import numpy as np
import pytest
from support.stages import TWO_BY_TWO

import meshfold as mf
from meshfold.driver import running

X = np.arange(128 * 64, dtype=np.float32).reshape(128, 64) % 251


@mf.kernel
def double(x):
    y = mf.empty(x.shape, x.dtype)
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        y[m, n] = x[m, n] * 2
    return y


@pytest.mark.parametrize("view", [np.transpose, np.flipud, lambda x: x[64:]], ids=["turned", "flipped", "cut"])
def test_a_view_on_several_chips(view):
    compiled = mf.compile(lambda x: double(view(x)), X, target="wormhole-n300", layout="free", tune=False)
    assert compiled._planned.on_mesh
    np.testing.assert_array_equal(compiled(X), 2 * view(X))


def test_equal_kernels_each_run_their_own_plan():
    pins = {"launches.0.fold": "m:4", "launches.1.fold": "n:2"}
    compiled, ran = mf.compile(lambda x: double(double(x)), X, pin=pins, **TWO_BY_TWO), []
    result = compiled._run(
        (X,), {}, lambda launch, tensors: ran.append(launch.plan) or running.execute(launch, tensors)
    )
    assert [plan.levels["core"].fold for plan in ran] == [(("m", 4),), (("n", 2),)]
    np.testing.assert_array_equal(result, 4 * X)


def test_any_keywords():
    compiled = mf.compile(lambda x, **options: double(x) + options["bias"], X, bias=1, **TWO_BY_TWO)
    np.testing.assert_array_equal(compiled(X, bias=1), 2 * X + 1)
    np.testing.assert_array_equal(compiled(X), 2 * X + 1)
    with pytest.raises(mf.Error, match=r"compiled for \{'bias': 1\}"):
        compiled(X, bias=2)


@pytest.mark.parametrize("example", [X, mf.Tensor(X.shape, "f32")], ids=["array", "tensor"])
def test_tensors_within_an_argument(example, tmp_path):
    starred = mf.compile(lambda *xs: double(xs[0]), example, **TWO_BY_TWO)
    listed = mf.compile(lambda xs: double(xs[0]), [example], **TWO_BY_TWO)
    np.testing.assert_array_equal(starred(X + 1), 2 * X + 2)
    np.testing.assert_array_equal(listed([X + 1]), 2 * X + 2)
    with pytest.raises(mf.Error, match="this was compiled for"):
        listed([X[:64]])
    with pytest.raises(mf.Error, match="xs holds tensors"):
        listed.emit("metalium", tmp_path)


def test_lengths_that_are_too_long_to_try():
    tensor = mf.Tensor((mf.Dim("n", max=1 << 20), 4096), "bf16")
    with pytest.raises(mf.Error, match=r"takes 8 GiB, and the limit .* is 2 GiB"):
        mf.compile(lambda x: double(x), tensor, **TWO_BY_TWO)


@pytest.mark.parametrize(
    "steering",
    [{"exp": None}, {"layout": 5}, {"layout": {"x": 5}}, {"plan": 5}, {"pin": {1: 2}}, {"no_cache": "no"}],
    ids=str,
)
def test_steering_of_the_wrong_type(steering):
    with pytest.raises(mf.Error, match=f"{next(iter(steering))}= .*takes a"):
        mf.compile(double, X, target="wormhole", **steering)


def test_a_source_that_is_none():
    with pytest.raises(mf.Error, match="not this ndarray"):
        mf.compile(X, target="wormhole")


def test_on_refuses_what_is_for_models():
    with pytest.raises(mf.Error, match=r"Use mf\.compile"), mf.on("wormhole", storage="bfp8"):
        pass


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mf.zero((1,))", "no attribute 'zero'. Did you mean 'zeros'?"),
        ("raise SystemExit(0)", "SystemExit"),
        ("1 / 0", "Zero"),
    ],
)
def test_the_users_mistakes_are_theirs(line, message, tmp_path, call):
    (source := tmp_path / "my-packages" / "mine.py").parent.mkdir()
    source.write_text(f"import meshfold as mf\ndef f():\n    {line}\n")
    status, _, complaint = call("plan", f"{source}:f", "-t", "wormhole")
    assert status == 2 and "mine.py:3" in complaint and message in complaint


def test_saving_keeps_inputs_of_any_name(tmp_path, call):
    (source := tmp_path / "mine.py").write_text(
        "from meshfold.library import KERNELS\ndef f(file, out0):\n    return KERNELS['matmul'](file, out0)\n"
    )
    flags = "-i", "file=4x8:f32:0..3", "-i", "out0=8x2:f32:0..3", "--no-tune", "--save", tmp_path / "saved.npz"
    assert call("run", f"{source}:f", "-t", "wormhole", *flags)[0] == 0
    saved = np.load(tmp_path / "saved.npz")
    np.testing.assert_array_equal(saved["out0"], saved["file"] @ saved["out0_"])


def test_a_layout_overrules_a_stored_plans_pages():
    plan = mf.compile(double, X, **TWO_BY_TWO).plan
    wider = np.hstack([X, X])
    with pytest.raises(mf.Error, match="pitch"):
        mf.compile(double, wider, plan=plan, **TWO_BY_TWO)
    np.testing.assert_array_equal(mf.compile(double, wider, plan=plan, layout="dram", **TWO_BY_TWO)(wider), 2 * wider)


def test_a_plan_is_saved_through_a_link(tmp_path):
    (tmp_path / "link.json").symlink_to("plan.json")
    mf.compile(double, X, **TWO_BY_TWO).save_plan(tmp_path / "link.json")
    assert (tmp_path / "link.json").is_symlink() and "double" in (tmp_path / "plan.json").read_text()
