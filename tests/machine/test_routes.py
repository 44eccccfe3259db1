"""Routes in bulk agree with a packet that takes one hop at a time."""

import numpy as np
import pytest

from meshfold.machine.load import load_machine
from meshfold.machine.routes import hops_between, link_loads, links_of_sets

ROUTERS = (5, 4)
WIRINGS = [("mesh", "both"), ("torus", "both"), ("torus", "increasing"), ("torus", "decreasing")]


def walked(network, start, end):
    """How often each link is taken: first those along the first dimension, by line, way and router."""
    place, taken = list(start), []
    for side in map("xy".index, network.order):
        size, links = ROUTERS[side], np.zeros((ROUTERS[1 - side], 2, ROUTERS[side]))
        if network.topology == "mesh":
            is_downward = end[side] < place[side]
        elif network.direction == "both":
            is_downward = (end[side] - place[side]) % size > size / 2
        else:
            is_downward = network.direction == "decreasing"
        while place[side] != end[side]:
            links[place[1 - side], int(is_downward), place[side]] += 1
            place[side] = (place[side] + (-1 if is_downward else 1)) % size
        taken.append(links.ravel())
    return np.concatenate(taken)


@pytest.mark.parametrize("order", ["xy", "yx"])
@pytest.mark.parametrize(("topology", "direction"), WIRINGS)
def test_every_route(order, topology, direction):
    wiring = {"order": order, "topology": topology, "direction": direction}
    network = load_machine("wormhole").network("core", 0).model_copy(update=wiring)
    places = np.array(list(np.ndindex(ROUTERS)))
    starts, ends = np.broadcast_arrays(places[:, None], places[None, :])
    expected = np.array([[walked(network, start, end) for end in places] for start in places])
    np.testing.assert_array_equal(links_of_sets(network, ROUTERS, starts, ends), expected.sum(axis=1))
    np.testing.assert_array_equal(hops_between(network, ROUTERS, starts, ends), expected.sum(axis=2))
    everywhere = np.ones(ROUTERS)
    rounding = len(places) * np.finfo(np.float32).eps
    np.testing.assert_allclose(link_loads(network, everywhere, everywhere), expected.mean(axis=(0, 1)), rounding)
