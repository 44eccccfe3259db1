import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from meshfold.plan.arena import Arena, Life


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 9), st.integers(0, 4)), max_size=12))
def test_tensors_alive_together_never_overlap(drawn):
    arena = Arena({number: Life(size, first, first + span) for number, (size, first, span) in enumerate(drawn)})
    for (one, a), (other, b) in itertools.combinations(arena.lives.items(), 2):
        if a.first <= b.last and b.first <= a.last:
            assert (
                arena.offsets[one] + a.nbytes <= arena.offsets[other]
                or arena.offsets[other] + b.nbytes <= arena.offsets[one]
            )
    assert arena.nbytes >= arena.peak
