"""What `op.py` has in addition for a mesh of chips. All that follows the line of hashes is copied into it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import ttnn

####


class Share(NamedTuple):
    """How an argument or a result lies over the mesh. In a shape, None is a size that each call chooses."""

    runs: tuple[int, ...]
    """For each dimension of the mesh, how many elements in a row each chip takes in its turn. With 0, each has all."""
    whole: tuple[int | None, ...]
    shard: tuple[int | None, ...]
    padded: tuple[int, ...] = ()
    """The shape to which zeros first fill it, if the chips do not divide its own."""


class Mesh:
    """Every chip runs each launch on its own shards. Between launches, ttnn's collectives move those."""

    def __init__(self, sizes: tuple[int, ...], rings: tuple[bool, ...], fabric: Any, packet_bytes: int, reserved: int):
        self.sizes, self.rings = sizes, rings
        self.fabric, self.packet_bytes, self.reserved = fabric, packet_bytes, reserved
        self.shape = (1, *sizes)[-2:]
        self.shares: dict[str, Share] = {}

    def open(self, number: int, **options: Any) -> Any:
        """The collectives' semaphores get a region of their own, or they would lie among the temporaries."""
        if number:
            raise ValueError("a mesh takes the first chips that it can see. Choose them with TT_VISIBLE_DEVICES.")
        router = ttnn.FabricRouterConfig()
        router.max_packet_payload_size_bytes = self.packet_bytes
        ttnn.set_fabric_config(self.fabric, router_config=router)
        dispatch = ttnn.DispatchCoreConfig(ttnn.DispatchCoreType.WORKER)
        options = {"l1_small_size": self.reserved, "dispatch_core_config": dispatch, **options}
        return ttnn.open_mesh_device(ttnn.MeshShape(*self.shape), **options)

    def expect(self, device: Any) -> None:
        if tuple(device.shape) != self.shape:
            found, planned = ("x".join(map(str, shape)) for shape in (device.shape, self.shape))
            raise ValueError(f"this was planned for a mesh of {planned} chips, not {found}. Use op.open_device().")

    def on_host(self, shards: Sequence[Any]) -> Any:
        return ttnn.from_host_shards(list(shards), ttnn.MeshShape(*self.shape))

    def apart(self, tensor: Any) -> list[Any]:
        return list(ttnn.get_device_tensors(tensor.cpu()))

    def shard_shape(self, name: str, whole: Sequence[int]) -> tuple[int, ...]:
        return tuple(size or given for size, given in zip(self.shares[name].shard, whole, strict=True))

    def cut(self, name: str, values: Any) -> list[Any]:
        share, given = self.shares[name], np.shape(values)
        if len(given) != len(share.whole) or any(a not in (None, b) for a, b in zip(share.whole, given, strict=True)):
            raise ValueError(f"{name} is {given}, but this was planned for {share.whole}. Give the whole tensor.")
        padding = [(0, size - own) for size, own in zip(share.padded or given, given, strict=True)]
        values = np.pad(values, padding) if share.padded else np.ascontiguousarray(values)
        shape = self.shard_shape(name, given)
        return [self._elements(values, share, position).reshape(shape) for position in np.ndindex(self.sizes)]

    def joined(self, name: str, shards: Any) -> Any:
        if name not in self.shares:
            raise ValueError("this tensor did not come from op.py. Give download its name.")
        share, seen = self.shares[name], shards.shape[len(self.sizes) :]
        shape = tuple(size or seen[dimension] for dimension, size in enumerate(share.whole))
        whole = np.empty(share.padded or shape, shards.dtype)
        for position in np.ndindex(self.sizes):
            elements = self._elements(whole, share, position)
            elements[...] = shards[position].reshape(elements.shape)
        return whole[tuple(map(slice, shape))]

    def _elements(self, whole: Any, share: Share, position: tuple[int, ...]) -> Any:
        """A view of those that one chip has. Longer runs are cut first."""
        shape, index, left = list[int](), list[Any](), whole.size
        for run, chips, place in sorted(zip(share.runs, self.sizes, position, strict=True), reverse=True):
            if run:
                shape += [left // (run * chips), chips]
                index += [slice(None), place]
                left = run
        return whole.reshape(*shape, left)[(*index, ...)]

    def exchange(
        self,
        kind: str,
        tensor: Any,
        shape: tuple[int, ...],
        dimension: int,
        scattered: int | None,
        gathered: int | None,
    ) -> Any:
        """Along one dimension of the mesh. In `shape` the tensor has the same tiles, so nothing is copied for it."""
        tensor = ttnn.reshape(tensor, shape)
        options = {"cluster_axis": dimension + 2 - len(self.sizes), "memory_config": ttnn.DRAM_MEMORY_CONFIG}
        if kind == "slice":
            return ttnn.mesh_partition(tensor, scattered, **options)
        if kind == "all-gather":
            return ttnn.all_gather(tensor, gathered, **options)
        options["topology"] = ttnn.Topology.Ring if self.rings[dimension] else ttnn.Topology.Linear
        if kind == "reduce-scatter":
            return ttnn.reduce_scatter(tensor, scattered, use_l1_small_for_semaphores=True, **options)
        return ttnn.experimental.all_to_all_async_generic(tensor, in_dim=gathered, out_dim=scattered, **options)
