"""Bits, unsigned and 16-bit integers, random numbers, searches, locks and pointers, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support.cases import normal
from support.stages import TWO_BY_TWO

import meshfold as mf
from meshfold.ir.tile import MapOp, dtype_of, find

RANDOM = np.random.default_rng(0)


def launch(kernel, grid, *args, where=TWO_BY_TWO):
    with mf.on(**where) as launches:
        kernel[grid](*args)
    return launches


@triton.jit
def reinterpreted(x, y, N: tl.constexpr):
    i = tl.arange(0, N)
    value = tl.load(x + i).to(y.dtype.element_ty, bitcast=True)
    tl.store(y + i, value)


@pytest.mark.parametrize("kind", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_floats_and_their_bits(kind):
    limits, integer = ml_dtypes.finfo(kind), np.dtype(f"int{np.dtype(kind).itemsize * 8}")
    edges = [0.0, -0.0, 1.0, limits.max, -limits.smallest_normal, limits.smallest_subnormal, np.inf, -np.inf]
    floats = RANDOM.integers(np.iinfo(integer).min, np.iinfo(integer).max, 256).astype(integer).view(kind)
    floats[:8] = np.array(edges, np.float32).astype(kind)
    floats[np.isnan(floats.astype(np.float32))] = 3
    bits, back = np.zeros(256, integer), np.zeros(256, kind)
    launch(reinterpreted, (1,), floats, bits, 256)
    launch(reinterpreted, (1,), floats.view(integer), back, 256)
    np.testing.assert_array_equal(bits, floats.view(integer))
    np.testing.assert_array_equal(back.astype(np.float32), floats.astype(np.float32))


@pytest.mark.parametrize("use", ["flip", "sums", "high product"])
def test_a_floats_bits_are_integers_to_every_operation(use):
    @triton.jit
    def of_bits(x, y, USE: tl.constexpr):
        i = tl.arange(0, 8)
        bits = tl.load(x + i).to(tl.int32, bitcast=True)
        if USE == "flip":
            tl.store(y + i, tl.flip(bits, 0))
        elif USE == "sums":
            tl.store(y + i, tl.cumsum(bits, 0))
        else:
            tl.store(y + i, tl.umulhi(bits, bits))

    x, y = np.abs(normal((8,), "f32")), np.zeros(8, np.int32)
    launch(of_bits, (1,), x, y, use, where={"target": "cpu", "tune": False})
    bits = x.view(np.int32)
    expected = {"flip": bits[::-1], "sums": bits.cumsum(dtype=np.int32), "high product": bits.astype(int) ** 2 >> 32}
    np.testing.assert_array_equal(y, expected[use])


@pytest.mark.parametrize("kind", [np.int16, np.uint16, np.uint32])
@pytest.mark.parametrize("where", [TWO_BY_TWO, {"target": "cpu", "tune": False}], ids=["wormhole", "cpu"])
def test_integers_wrap_and_divide_as_their_type_does(kind, where):
    @triton.jit
    def mixed(a, b, y):
        i = tl.arange(0, 64)
        x, other = tl.load(a + i), tl.load(b + i)
        tl.store(y + i, tl.where(x < other, x * other + (x >> 3), tl.maximum(x, other) ^ other))

    a, b = RANDOM.integers(np.iinfo(kind).min, np.iinfo(kind).max, (2, 64), kind)
    launch(mixed, (1,), a, b, y := np.zeros(64, kind), where=where)
    np.testing.assert_array_equal(y, np.where(a < b, a * b + (a >> 3), np.maximum(a, b) ^ b))


def test_a_hash_of_positions_wraps():
    @triton.jit
    def hashed(y):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(y + i, (i * 2_000_000_011) >> 7)

    launch(hashed, (16,), y := np.zeros(16384, np.int32), where={"target": "cpu", "tune": False})
    np.testing.assert_array_equal(y, (np.arange(16384, dtype=np.int32) * np.int32(2_000_000_011)) >> 7)


def philox(seed, counters):
    """The first word of Philox 4x32-10 (Salmon and others, 2011)."""
    words, key = [counters.astype(np.uint64), *np.zeros((3, len(counters)), np.uint64)], [seed % 2**32, seed >> 32]
    for _ in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [(second >> 32) ^ words[1] ^ key[0], second % 2**32, (first >> 32) ^ words[3] ^ key[1], first % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words[0].astype(np.uint32).view(np.int32)


def test_random_numbers_are_those_of_a_gpu():
    @triton.jit
    def drawn(y, seed):
        i = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(y + i, tl.rand(seed, i))

    launch(drawn, (2,), y := np.zeros(128, np.float32), 2**40 + 7)
    words = philox(2**40 + 7, np.arange(128))
    np.testing.assert_allclose(y, np.where(words < 0, ~words, words) / 2**31, rtol=2**-22)


@pytest.mark.parametrize("way", ["sort", "topk", "flip"])
def test_sort_topk_and_flip(way):
    @triton.jit
    def ordered(x, y, WAY: tl.constexpr):
        rows = tl.arange(0, 4)[:, None]
        value = tl.load(x + rows * 16 + tl.arange(0, 16)[None, :])
        result = tl.sort(value) if WAY == "sort" else tl.topk(value, 2) if WAY == "topk" else value.flip(0)
        tl.store(y + rows * result.shape[1] + tl.arange(0, result.shape[1])[None, :], result)

    x = np.round(normal((4, 16), "f32") * 2)
    x[0, :2] = np.inf, -np.inf
    expected = {"sort": np.sort(x), "topk": np.sort(x)[:, :-3:-1], "flip": x[::-1]}[way]
    launch(ordered, (1,), x, y := np.zeros(expected.shape, np.float32), way)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("count", [2, 19])
def test_a_binary_search_gives_an_address(count):
    @triton.jit
    def found(starts, x, y, n):
        low, high = 0, n
        while low < high:
            middle = (low + high) // 2
            if tl.load(starts + middle) <= tl.program_id(0):
                low = middle + 1
            else:
                high = middle
        tl.store(y + tl.program_id(0), tl.load(x + low - 1))

    starts, x = np.sort([0, *RANDOM.integers(0, 40, count - 1)]).astype(np.int32), normal((count,), "f32")
    launch(found, (40,), starts, x, y := np.zeros(40, np.float32), count)
    np.testing.assert_array_equal(y, x[np.searchsorted(starts, np.arange(40), "right") - 1])


def test_an_address_that_a_reduction_gives_is_stored_by_an_earlier_launch():
    @triton.jit
    def by_largest(scores, x, y):
        row, i = tl.program_id(0), tl.arange(0, 32)
        tl.store(y + row * 32 + i, tl.load(x + tl.argmax(tl.load(scores + row * 32 + i), 0) * 32 + i))

    scores, x = normal((5, 32), "f32"), normal((32, 32), "f32", seed=1)
    launches = launch(by_largest, (5,), scores, x, y := np.zeros((5, 32), np.float32))
    assert len(launches) == 2
    np.testing.assert_array_equal(y, x[scores.argmax(1)])


def test_a_lock_makes_the_programs_take_turns():
    @triton.jit
    def summed(x, y, lock):
        i = tl.arange(0, 32)
        part = tl.load(x + tl.program_id(0) * 32 + i)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        if tl.load(lock + 1) == 0:
            tl.atomic_xchg(lock + 1, 1)
        else:
            part += tl.load(y + i)
        tl.store(y + i, part)
        tl.atomic_xchg(lock, 0)

    x, y, lock = np.round(normal((6, 32), "f32") * 8), np.full(32, 9, np.float32), np.zeros(2, np.int32)
    launch(summed, (6,), x, y, lock)
    np.testing.assert_array_equal(y, x.sum(0))
    assert lock.tolist() == [0, 1]
    with pytest.raises(mf.Error, match="a lock that starts free"):
        launch(summed, (6,), x, y, np.ones(2, np.int32))


def test_a_triangle_is_inverted_row_by_row():
    @triton.jit
    def inverted(lower, y):
        i = tl.arange(0, 16)
        at = i[:, None] * 16 + i[None, :]
        inverse = -tl.load(lower + at)
        for r in range(2, 16):
            row = tl.sum(tl.where((i == r)[:, None], inverse, 0.0), 0)
            inverse = tl.where((i == r)[:, None], row + tl.sum(row[:, None] * inverse, 0), inverse)
        tl.store(y + at, inverse + (i[:, None] == i[None, :]))

    lower = np.tril(normal((16, 16), "f32"), -1) / 4
    launch(inverted, (1,), lower, y := np.zeros_like(lower))
    np.testing.assert_allclose(y, np.linalg.inv(np.eye(16) + lower), atol=2**-16)  # 16 sums of 16 terms under 1.


def test_pointers_that_are_objects_or_entries_of_a_table():
    class Within:
        def __init__(self, tensor, offset):
            self.whole, self.dtype, self.data_ptr = tensor, tensor.dtype, tensor[offset:].data_ptr

    @triton.jit
    def added(sources, targets, last):
        i = tl.arange(0, 32)
        kind: tl.constexpr = tl.pointer_type(tl.float32)
        source, target = tl.load(sources + tl.program_id(0)).to(kind), tl.load(targets + tl.program_id(0)).to(kind)
        tl.store(target + i, tl.load(source + i) + tl.load(last - i))

    a, b, c, y, z = (torch.arange(64.0) * n for n in (1, 2, 3, 0, 0))
    tables = (torch.tensor([each.data_ptr() for each in row]) for row in ((a, b[32:], b), (y, y[32:], z)))
    launch(added, (3,), *tables, Within(c, 63))
    assert torch.equal(torch.cat([y, z[:32]]), torch.cat([a[:32], b[32:], b[:32]]) + c.flip(0)[:32].repeat(3))


def test_a_table_may_point_only_at_tensors_that_are_arguments_too():
    @triton.jit
    def copied(sources, x, y):
        i = tl.arange(0, 32)
        tl.store(y + i, tl.load(tl.load(sources).to(x.dtype) + i))

    x, y = torch.arange(32.0), torch.zeros(32)
    launch(copied, (1,), torch.tensor([x.data_ptr()]), x, y)
    assert torch.equal(y, x)


@pytest.mark.parametrize("programs", [3, 8])
def test_a_persistent_loop_with_a_second_counter_becomes_a_grid(programs):
    @triton.jit
    def doubled(x, y, P: tl.constexpr):
        i, written = tl.arange(0, 32), tl.program_id(0) - P
        for tile in range(tl.program_id(0), 20, P):
            value = tl.load(x + (tile % 5 * 32 + i[:, None]) * 128 + tile // 5 * 32 + i[None, :])
            written += P
            tl.store(y + (written % 5 * 32 + i[:, None]) * 128 + written // 5 * 32 + i[None, :], value * 2)

    x = normal((160, 128), "f32")
    (planned,) = launch(doubled, (programs,), x, y := np.zeros_like(x), programs)
    np.testing.assert_array_equal(y, x * 2)
    assert sorted((axis.extent, axis.block) for axis in planned.problem.kernel.axes.values()) == [(128, 0), (160, 0)]


def test_accumulating_by_lane_is_an_ordinary_reduction():
    @triton.jit
    def largest(x, y):
        rows, top = tl.arange(0, 8)[:, None], tl.full((8, 64), -float("inf"), tl.float32)
        for start in range(0, 300, 64):
            columns = start + tl.arange(0, 64)[None, :]
            value = tl.load(x + rows * 300 + columns, columns < 300, 0.0)
            top = tl.where(columns < 300, tl.where((top > value) | (top != top), top, value), top)
        tl.store(y + rows, tl.reduce(top, 1, larger)[:, None])

    x = normal((8, 300), "f32") - 9
    x[1, 7] = np.nan
    (planned,) = launch(largest, (1,), x, y := np.zeros(8, np.float32))
    np.testing.assert_array_equal(y, x.max(1))
    assert planned.problem.kernel.splittable_loops and not any(x.block for x in planned.problem.kernel.axes.values())


@triton.jit
def larger(a, b):
    return tl.where((a > b) | (a != a), a, b)


def test_a_lookup_may_reach_past_the_view_that_was_passed():
    @triton.jit
    def chosen(first, ids, bias, y):
        i = tl.arange(0, 32)
        value = tl.load(first + tl.load(ids + tl.program_id(0)) * 32 + i)
        if bias:
            value += tl.load(bias + i)
        tl.store(y + tl.program_id(0) * 32 + i, value)

    rows, ids = normal((5, 32), "f32"), np.array([2, 0], np.int32)
    launch(chosen, (2,), rows[1], ids, rows[0].copy(), y := np.zeros((2, 32), np.float32))
    np.testing.assert_array_equal(y, rows[[3, 1]] + rows[0])


def test_a_branch_that_stores_zeros_leaves_the_blocks_of_the_other_free():
    @triton.jit
    def by_expert(x, w, experts, y):
        rows, i = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 32)
        expert = tl.load(experts + tl.program_id(0))
        if expert == -1:
            tl.store(y + rows * 32 + i[None, :], 0.0)
            return
        total = tl.zeros((32, 32), tl.float32)
        for k in range(0, 96, 32):
            weights = tl.load(w + (expert * 96 + k + i[:, None]) * 32 + i[None, :])
            total += tl.dot(tl.load(x + rows * 96 + k + i[None, :]), weights)
        tl.store(y + rows * 32 + i[None, :], total)

    x, w = np.round(normal((96, 96), "f32")), np.round(normal((2, 96, 32), "f32", seed=1))
    (planned,) = launch(by_expert, (3,), x, w, np.array([1, -1, 0], np.int32), y := np.ones((96, 32), np.float32))
    np.testing.assert_array_equal(y, np.concatenate([x[:32] @ w[1], np.zeros((32, 32)), x[64:] @ w[0]]))
    assert [axis.block for axis in planned.problem.kernel.axes.values() if axis.extent == 96] == [0]


@pytest.mark.parametrize("part", [np.s_[:, 8:], np.s_[1::2, 4:12]], ids=["columns", "steps"])
def test_a_compiled_host_may_pass_slices_on_a_cpu(part):
    @triton.jit
    def doubled(x, y, stride):
        at = tl.program_id(0) * stride + tl.arange(0, 8)
        tl.store(y + at, tl.load(x + at) * 2)

    def host(x):
        y = torch.zeros_like(x)
        doubled[(len(x[part]),)](x[part], y[part], x[part].stride(0))
        return y

    x, expected = torch.arange(96.0).view(6, 16), torch.zeros(6, 16)
    expected[part] = x[part] * 2
    assert torch.equal(mf.compile(host, x, target="cpu", tune=False)(x), expected)


def test_shifts_of_64_bits_reach_the_sign():
    @triton.jit
    def shifted(x, places, y):
        i = tl.arange(0, 4)
        value = tl.load(x + i)
        tl.store(y + i, (value >> 63) + (value << tl.load(places + i)))

    x, places = np.array([2**62 + 1, -5, 1, 3]), np.array([63, 1, 63, 0])
    launch(shifted, (1,), x, places, y := np.zeros(4, np.int64), where={"target": "cpu", "tune": False})
    np.testing.assert_array_equal(y, (x >> 63) + (x << places))


def test_a_scan_gives_the_addresses_of_a_compaction():
    @triton.jit
    def positives(x, y):
        value = tl.load(x + tl.arange(0, 16))
        tl.store(y + tl.cumsum((value > 0).to(tl.int32)) - 1, value, value > 0)

    x = normal((16,), "f32")
    launch(positives, (1,), x, y := np.zeros(16, np.float32))
    np.testing.assert_array_equal(y[: (x > 0).sum()], x[x > 0])


def test_stores_of_two_branches_keep_their_order_with_a_third():
    @triton.jit
    def stored(flags, y):
        i, flag = tl.program_id(0) * 8 + tl.arange(0, 8), tl.load(flags + tl.program_id(0))
        if flag == 0:
            tl.store(y + i, 0.0)
        tl.store(y + i, 7.0, i % 8 < 4)
        if flag != 0:
            tl.store(y + i, i.to(tl.float32))

    launch(stored, (2,), np.array([0, 1], np.int32), y := np.ones(16, np.float32))
    np.testing.assert_array_equal(y, [7] * 4 + [0] * 4 + list(range(8, 16)))


def test_a_count_that_is_divided_by_what_is_loaded_has_room_only_for_its_tensor():
    @triton.jit
    def in_parts(x, lengths, parts, y):
        length, total = tl.load(lengths), 0.0
        each = tl.cdiv(tl.cdiv(length, tl.load(parts)), 32) * 32
        end = tl.minimum((tl.program_id(0) + 1) * each, length)
        for start in range(tl.program_id(0) * each, end, 32):
            total += tl.sum(tl.load(x + start + tl.arange(0, 32), start + tl.arange(0, 32) < end, 0.0))
        tl.store(y + tl.program_id(0), total)

    x, y = np.arange(200, dtype=np.float32), np.zeros(3, np.float32)
    (planned,) = launch(in_parts, (3,), x, np.array([150], np.int32), np.array([3], np.int32), y)
    assert y.tolist() == [x[:64].sum(), x[64:128].sum(), x[128:150].sum()]
    assert max(planned.problem.extents.values()) <= 200


def test_gates_by_token_and_head_do_not_take_a_tile_for_each():
    @triton.jit
    def gated(x, gates, y):
        head, i = tl.program_id(0), tl.arange(0, 64)
        at, gate = (i[:, None] * 3 + head) * 64 + i[None, :], tl.load(gates + i * 3 + head)
        value = tl.load(x + at)
        tl.store(y + at, tl.dot(value, value) * (gate[:, None] - gate[None, :]))

    x, gates = np.round(normal((64, 3, 64), "f32")), np.round(normal((64, 3), "f32", seed=1))
    launch(gated, (3,), x, gates, y := np.zeros_like(x))
    np.testing.assert_array_equal(y, np.einsum("ihk,khj->ihj", x, x) * (gates[:, :, None] - gates.T))


@triton.jit
def smoothed(x, y, ROWS, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BY_BLOCK: tl.constexpr):
    """A running mean of each row, which no rule proves to be the same for all blocks."""
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    mean = tl.zeros((BLOCK_M,), tl.float32)
    for step in range(N // BLOCK_N):
        block = tl.load(x + m[:, None] * N + step * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], m[:, None] < ROWS)
        part = tl.max(block, 1) if BY_BLOCK else tl.sum(block, 1) / BLOCK_N
        mean += (part - mean) / (step + 1)
    tl.store(y + m, mean, m < ROWS)


@pytest.mark.parametrize("by_block", [False, True])
def test_constant_blocks_are_searched_only_where_the_result_is_the_same(by_block):
    x, y = normal((64, 512), "f32"), np.zeros(64, np.float32)
    where = TWO_BY_TWO | {"fidelity": "HiFi4"}
    (planned,) = launch(smoothed, lambda meta: (64 // meta["BLOCK_M"],), x, y, 64, 512, 32, 16, by_block, where=where)
    expected = x.reshape(64, -1, 16).max(2).mean(1) if by_block else x.mean(1)
    np.testing.assert_allclose(y, expected, atol=2**-8)
    steps = min(axis.extent for axis in planned.problem.kernel.axes.values() if axis.block == 1)
    assert (steps == 32) == by_block


@triton.jit
def unpacked(packed, zeros, y, SPELLING: tl.constexpr):
    m, n = tl.arange(0, 4)[:, None], tl.arange(0, 128)[None, :]
    byte, place = tl.load(packed + m * 64 + n // 2), n % 2 * 4
    if SPELLING == "shift":
        code = (byte >> place & 15) - 8
    elif SPELLING == "choice":
        code = tl.where(n % 2 == 0, byte & 15, byte >> 4 & 15)
    elif SPELLING == "signed":
        code = (byte.to(tl.int32) << 28 - place) >> 28
    else:
        code = (byte >> place & 15) - (tl.load(zeros + m * 64 + n // 2) >> place & 15)
    tl.store(y + m * 128 + n, code.to(tl.float32))


@pytest.mark.parametrize("spelling", ["shift", "choice", "signed", "zeros"])
@pytest.mark.parametrize("kind", [np.uint8, np.int8])
def test_nibbles_are_unpacked_in_floats(spelling, kind):
    def nibbles(bytes_):
        return np.stack([bytes_ % 16, bytes_ // 16], -1).reshape(4, 128).astype(int)

    packed, y = np.arange(256, dtype=np.uint8).reshape(4, 64), np.zeros((4, 128), np.float32)
    zeros = RANDOM.permuted(packed)
    where = TWO_BY_TWO | {"accumulate": "bf16"}
    (planned,) = launch(unpacked, (1,), packed.view(kind), zeros.view(kind), y, spelling, where=where)
    codes = nibbles(packed)
    expected = {"shift": codes - 8, "choice": codes, "signed": (codes ^ 8) - 8, "zeros": codes - nibbles(zeros)}
    np.testing.assert_array_equal(y, expected[spelling])
    assert all(dtype_of(op.result).is_float for op in find(planned.problem.kernel, MapOp))


@triton.jit
def two_passes(x, y, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    powers = tl.exp(tl.load(x + i))
    tl.store(y + i, powers)
    tl.store(y + i, tl.load(y + i) / tl.sum(powers))


@triton.jit
def reversed_in_place(x, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(x + i, tl.load(x + N - 1 - i))


def test_a_long_row_that_is_read_back_is_cut_only_where_its_order_holds():
    x, y = normal((3, 8192), "f32"), np.zeros((3, 8192), np.float32)
    launch(two_passes, (3,), x, y, 8192)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-4)
    row = x[0, :512].copy()
    with mf.on(**TWO_BY_TWO):
        reversed_in_place[(1,)](row, 512)
    np.testing.assert_array_equal(row, x[0, :512][::-1])


@triton.jit
def largest_magnitude(a, b):
    return tl.where(tl.abs(a) > tl.abs(b), a, b)


@triton.jit
def by_custom_combine(x, y, N: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, 1024)
    best = tl.zeros((1024,), tl.float32)
    for start in range(0, N, 1024):
        best = largest_magnitude(best, tl.load(x + row * N + start + i, start + i < N))
    tl.store(y + row, tl.reduce(best, 0, largest_magnitude))


def test_a_custom_combine_folds_a_wide_accumulator():
    x, y = normal((3, 2500), "f32"), np.zeros(3, np.float32)
    launch(by_custom_combine, (3,), x, y, 2500)
    np.testing.assert_array_equal(y, x[range(3), np.abs(x).argmax(1)])


@triton.jit
def later_unless_zero(a, b):
    return tl.where(b == 0, a, b)


@triton.jit
def last_nonzero(x, y):
    tl.store(y, tl.reduce(tl.load(x + tl.arange(0, 128)), 0, later_unless_zero))


def test_a_custom_combine_keeps_the_order_of_lanes():
    x, y = np.zeros(128, np.float32), np.zeros(1, np.float32)
    x[[5, 34]] = 1, 2
    launch(last_nonzero, (1,), x, y)
    assert y == 2


@triton.jit
def clipped_by_block(x, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(x + i)
    tl.store(y + i, block * tl.minimum(1.0, 6 / tl.max(block)))


def test_a_threshold_that_no_probe_reaches_keeps_its_blocks():
    x, y = np.abs(normal((2048,), "f32")) * 4 + 1, np.zeros(2048, np.float32)
    launch(clipped_by_block, lambda meta: (2048 // meta["BLOCK"],), x, y, 32)
    blocks = x.reshape(-1, 32)
    np.testing.assert_allclose(y, (blocks * np.minimum(1, 6 / blocks.max(1, keepdims=True))).ravel(), rtol=1e-5)


def test_a_grid_may_refuse_other_blocks():
    x, y = normal((64, 512), "f32"), np.zeros(64, np.float32)
    launch(smoothed, lambda meta: (2 // (32 // meta["BLOCK_M"]),), x, y, 64, 512, 32, 16, False)
    np.testing.assert_allclose(y, x.mean(1), atol=2**-8)
