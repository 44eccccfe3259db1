"""The lines of `op.py` and of `check.py` that concern a mesh."""

from collections.abc import Iterator, Sequence

from meshfold.backends.request import Request
from meshfold.ir.lengths import Size, capacity, varies
from meshfold.ir.module import Role
from meshfold.ir.sharding import Collective


def declaration(request: Request) -> Iterator[str]:
    """Of the mesh, and of how the arguments and the results lie over it."""
    mesh, module = request.mesh, request.module
    if not mesh:
        return
    rings = tuple(map(mesh.is_ring, range(len(mesh.sizes))))
    if all(each.kind == "slice" for each in module.collectives):  # Nothing then leaves its chip.
        fabric = "DISABLED"
    else:
        fabric = "FABRIC_1D_RING" if any(rings) else "FABRIC_1D"
    settings = f"packet_bytes={mesh.settings.packet_bytes}, reserved={mesh.settings.reserved}"
    yield f"CHIPS = Mesh({mesh.sizes}, rings={rings}, fabric=ttnn.FabricConfig.{fabric}, {settings})"
    whole = module.interface
    shapes = {view.name: view.shape for view in whole.results}
    shapes |= {name: tensor.sizes for name, tensor in whole.having(Role.INPUT).items()}
    for name, shape in shapes.items():
        share, shard = module.shares[name], module.variables[name].tensor.sizes
        padded = f", padded={share.padded}" if share.padded else ""
        yield f"CHIPS.shares[{name!a}] = Share({share.runs}, {_fixed(shape)}, {_fixed(shard)}{padded})"


def _fixed(shape: Sequence[Size]) -> tuple[int | None, ...]:
    return tuple(None if varies([size]) else capacity(size) for size in shape)


def dimensions_of(collective: Collective) -> str:
    return f"dimension={collective.dimension}, scattered={collective.scattered}, gathered={collective.gathered}"
