import pytest
from support.cases import case
from support.runs import checked

import meshfold as mf
from meshfold.plan.tiling import Tiling
from meshfold.search import kernel, sampling

A = mf.Tensor((256, 256), "bf16")


@pytest.mark.parametrize("shape", [(1, 1, 1), (100, 70, 50), (4093, 4099, 1009)], ids=str)
@pytest.mark.slow
def test_matmul_of_any_shape(shape):
    m, k, n = shape
    checked(case("matmul", a=(m, k), b=(k, n)), "wormhole")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.slow
def test_attention_of_an_awkward_length(causal):
    checked(case("attention", q=(2, 3, 333, 64), k=(2, 3, 333, 64), v=(2, 3, 333, 64), causal=causal), "wormhole")


@pytest.mark.parametrize("name", ["softmax", "rms_norm"])
@pytest.mark.parametrize("shape", [(333, 781), (2, 50_000)], ids=str)
@pytest.mark.slow
def test_rows_short_and_long(name, shape):
    checked(case(name, x=shape), "blackhole")


@pytest.mark.parametrize(
    ("dtype", "target"), [("fp8", "mesh"), ("fp8", "wormhole"), ("bfp8", "wormhole"), ("bfp4", "wormhole")]
)
@pytest.mark.slow
def test_types_without_infinities(dtype, target):
    checked(case("matmul", dtype, a=(70, 100), b=(100, 64)), target)
    checked(case("softmax", dtype, x=(4, 33)), target)


def test_integers_are_exact():
    example = case("matmul", "i8", a=(70, 300), b=(300, 50))
    a, b = example.arguments.values()
    result = mf.compile("matmul", a, b, target="wormhole")(a, b)
    assert result.dtype == "int32" and (result == example.expected).all()


@pytest.mark.parametrize("target", ["extra-memory", "sub-cores", "two-chips", "mesh", "ring"])
@pytest.mark.slow
def test_matmul_on_other_structures(target):
    trial = checked(case("matmul", a=(300, 270), b=(270, 250)), target)
    assert all(level.used > 1 for name, level in trial.plan.levels.items() if name != "cluster")


def test_4096_cubed_moves_little_more_than_it_must():
    a = mf.Tensor((4096, 4096), "bf16")
    timing = mf.compile("matmul", a, a, target="wormhole").timing
    assert timing.cycles >= timing.bound_cycles == 128**3 * 32 // 64
    assert 3 * 4096**2 * 2 <= timing.dram_bytes <= 1.7 * 3 * 4096**2 * 2


def test_the_bound_counts_an_exponential_once_if_a_plan_can_share_it():
    x = mf.Tensor((2048, 512), "bf16")
    costly = {"core.vector.cycles.exp": 1000, "core.vector.f32_cycles.exp": 1000}
    timing = mf.compile("softmax", x, target="wormhole", set=costly, tune=False).timing
    cores, lanes = 64, 32
    assert timing.cycles >= timing.bound_cycles == x.size * 1000 // (cores * lanes)


def test_pins_are_kept_and_the_rest_is_searched():
    level = mf.compile("matmul", A, A, target="wormhole", pin={"core.blocks.k": 32, "fold": "n:2 m:4"}).plan.levels[
        "core"
    ]
    assert (level.blocks["k"], level.fold) == (32, (("n", 2), ("m", 4)))


def test_a_saved_plan_replays_and_is_checked(tmp_path):
    compiled = mf.compile("matmul", A, A, target="wormhole", pin={"fold": "m:8 n:8"})
    compiled.save_plan(path := tmp_path / "plan.json")
    assert mf.compile("matmul", A, A, target="wormhole", plan=path).timing == compiled.timing
    with pytest.raises(mf.Error, match="unknown tensor 'a'"):
        mf.compile("softmax", A, target="wormhole", plan=path)


def test_the_cache_spares_the_search_and_survives_damage(tmp_path, monkeypatch):
    searches = []
    real = kernel.search
    monkeypatch.setattr(kernel, "search", lambda *args: searches.append(1) or real(*args))

    def plan(**steering):
        return mf.compile("softmax", A, target="wormhole", **steering).plan, len(searches)

    first, _ = plan()
    assert plan() == (first, 1)
    assert plan(no_cache=True) == (first, 2)
    for entry in (tmp_path / "cache").rglob("*.json"):
        entry.write_bytes(entry.read_bytes()[:99])
    assert plan() == (first, 3)
    assert plan(set={"core.vector.lanes": 8})[1] == 4


@pytest.mark.parametrize("cuts_steps", [False, True])
@pytest.mark.parametrize("pins", [{}, {"moves.a.ahead": True, "moves.a.depth": 3}, {"fold": "m:2 k:2"}])
def test_a_run_grown_from_its_first_waves_and_steps_is_close_to_the_whole(monkeypatch, cuts_steps, pins):
    a, b = mf.Tensor((512, 4096), "bf16"), mf.Tensor((4096, 512), "bf16")
    fixed = {"blocks.m": 64, "blocks.n": 64, "blocks.k": 64, "moves.a.hold": "", "moves.b.hold": ""}
    small = {"chip.array.shape": [2, 2]}
    (whole,) = mf.compile("matmul", a, b, target="wormhole", set=small, pin=fixed | pins, tune=False)._launches
    monkeypatch.setattr(sampling, "_MOST_STEPS", 0 if cuts_steps else 10**9)
    sample = sampling.sampled_trace(Tiling(whole.problem, whole.plan.levels), whole.program)
    assert sample.dram_bytes == pytest.approx(whole.trace.dram_bytes, rel=1 / 32)  # One block may be read ahead.
    assert sample.cycles == pytest.approx(whole.trace.cycles, rel=0.1)  # Closer than the model's tail.
    assert sample.events < whole.trace.events / (12 if cuts_steps else 4)


def test_loads_are_shared_only_as_far_as_the_semaphores_go():
    @mf.kernel
    def normalised(a, b, factors):
        c = mf.empty((a.shape[0], b.shape[1]), "f32")
        for m, n in mf.grid(m=a.shape[0], n=b.shape[1]):
            total = mf.zeros((m, n))
            for k in mf.loop(k=a.shape[1]):
                total += a[m, k] @ b[k, n]
            for row in range(factors.shape[0]):
                total += factors[row, n]
            c[m, n] = total
        return c

    a, factors = mf.Tensor((1024, 1024), "bf16"), mf.Tensor((8, 1024), "bf16")
    compiled = mf.compile(normalised, a, a, factors, target="wormhole", pin={"fold": "m:8 n:8"}, tune=False)
    assert len(compiled._launches[0].program.semaphores) <= 15
    assert compiled.plan.levels["core"].moves["b"].share != ("separate",)
