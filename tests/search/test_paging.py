from collections import Counter

import meshfold as mf
from meshfold.plan.plan import Placement
from meshfold.search.paging import even_pitches


def test_pitches_come_in_the_order_of_their_busiest_banks():
    changes = {"chip.array.shape": "1x8", "chip.memory.banks": "west"}
    problem = (
        mf.compile("softmax", mf.Tensor((60, 100), "f32"), target="softhier", set=changes, tune=False)
        ._launches[0]
        .problem
    )
    pitches = even_pitches(problem, "x", Placement("dram", (5, 10), 10))
    busiest = [
        max(Counter((row * pitch + column) % 8 for row in range(12) for column in range(10)).values())
        for pitch in pitches
    ]
    assert sorted(pitches) == list(range(10, 18))
    assert busiest == sorted(busiest) and (busiest[0], busiest[-1]) == (15, 24)
