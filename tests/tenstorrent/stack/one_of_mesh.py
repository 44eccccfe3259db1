"""Runs a script as one chip of a line: one_of_mesh.py FOLDER PLACE CHIPS SCRIPT [ARGUMENT...].

wolfpine opens only one chip. So each chip has a process and a simulator of its own, and ttnn's functions for a mesh are
replaced by ones that pass their tensors through FOLDER, on the host.
"""

import itertools
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import ttnn

FOLDER, PLACE, CHIPS = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
WORDS = {ttnn.int32: "int32", ttnn.uint32: "uint32", ttnn.uint16: "uint16", ttnn.uint8: "uint8"}
rounds = itertools.count()


def of_all_chips(tensor):
    number = next(rounds)
    np.save(FOLDER / f"writing{PLACE}.npy", np.array(tensor.cpu().to_list()).reshape(tuple(tensor.shape)))
    (FOLDER / f"writing{PLACE}.npy").rename(FOLDER / f"{number}-{PLACE}.npy")
    paths = [FOLDER / f"{number}-{chip}.npy" for chip in range(CHIPS)]
    while not all(map(Path.exists, paths)):
        if (FOLDER / "ended").exists() and not all(map(Path.exists, paths)):
            sys.exit("Another chip has ended.")
        time.sleep(0.02)
    return list(map(np.load, paths))


def like(tensor, values):
    held = np.require(values.astype(WORDS.get(tensor.dtype, "float32")), requirements=["C", "W"])
    return ttnn.Tensor(held, tensor.dtype, None, tensor.layout, preserve_nan_values=True)


def collective(combine):
    def run(tensor, *dimensions, cluster_axis, memory_config, in_dim=None, out_dim=None, **_):
        assert cluster_axis == 1
        values = combine(of_all_chips(tensor), *(dimensions or (in_dim, out_dim)))
        return like(tensor, values).to(tensor.device(), memory_config)

    return run


def own(values, dimension):
    return np.split(values, CHIPS, dimension)[PLACE]


ttnn.set_fabric_config = lambda *_, **__: None
ttnn.open_mesh_device = lambda shape, l1_small_size, **_: ttnn.open_device(device_id=0, l1_small_size=l1_small_size)
ttnn.MeshDevice.shape = property(lambda _: ttnn.MeshShape(1, CHIPS))
ttnn.from_host_shards = lambda shards, _: shards[PLACE]
ttnn.get_device_tensors = lambda tensor: [like(tensor, values) for values in of_all_chips(tensor)]
ttnn.all_gather = collective(np.concatenate)
ttnn.reduce_scatter = collective(lambda shards, dimension: own(sum(shards), dimension))
ttnn.mesh_partition = collective(lambda shards, dimension: own(shards[PLACE], dimension))
ttnn.experimental.all_to_all_async_generic = collective(
    lambda shards, joined, dealt: np.concatenate([own(each, dealt) for each in shards], joined)
)

del sys.argv[:4]
sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
runpy.run_path(sys.argv[0], run_name="__main__")
