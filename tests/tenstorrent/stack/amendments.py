"""Things that Tensix does and wolfpine 2.2 does not. Tenstorrent's own matmuls and `where` rely on them."""

import numpy as np
from block_floats import memory_replaced
from framework.network import tt_noc
from framework.pe.tensix.backends.packer import PackerUnit
from framework.pe.tensix.backends.vector import VectorUnit

INCLUDE_SENDER = 1 << 17
"""NOC_CMD_BRCST_SRC_INCLUDE in noc_parameters.h."""
BLACKHOLE_COLUMNS_WITHOUT_CORES = (8, 9)


def multicast_only_to_other_cores(chip):
    """A multicast reaches the Tensix cores in its rectangle, and its sender only if asked to."""
    initiator, cells = tt_noc.NUI.RequestInitiator, tt_noc.rectangle_destinations
    multicast = initiator.handle_multicast_write_transfer

    def multicast_to_others(self, *args, **kwargs):
        def receives(cell):
            if chip == "blackhole" and cell[0] in BLACKHOLE_COLUMNS_WITHOUT_CORES:
                return False
            return self.ctrl & INCLUDE_SENDER or tt_noc.resolved_nui(self.nui.resolve_destination(cell)) is not self.nui

        tt_noc.rectangle_destinations = lambda *corners: list(filter(receives, cells(*corners)))
        return multicast(self, *args, **kwargs)

    initiator.handle_multicast_write_transfer = multicast_to_others


class _Adding:
    """L1, where a write adds its f32 or bf16 to what is there."""

    def __init__(self, memory):
        self.memory = memory

    def write(self, address, datum):
        size = len(datum)
        old, new = (
            np.frombuffer(bytes(raw).rjust(4, b"\0"), "<f4") for raw in (self.memory.read(address, size), datum)
        )
        with np.errstate(all="ignore"):
            bits = int((old + new).view("<u4")[0])
        if size == 2 and np.isfinite(old + new):
            bits += 0x8000
        self.memory.write(address, bits.to_bytes(4, "little")[-size:])


def accumulate_in_l1():
    """With Pack_L1_Acc set, a packer adds instead of overwriting. Metalium sets all four packers alike."""
    pack = PackerUnit.handle_pacr

    def pack_or_add(self, instruction, thread, arguments):
        state = self.backend.getThreadConfigValue(thread, "CFG_STATE_ID_StateID")
        if not self.getConfigValue(state, "THCON_SEC0_REG1_Pack_L1_Acc"):
            return pack(self, instruction, thread, arguments)
        with memory_replaced(self, _Adding(self.backend.addressable_memory)):
            return pack(self, instruction, thread, arguments)

    PackerUnit.handle_pacr = pack_or_add


def load_unsigned_halves():
    """SFPLOAD in the mode UINT16 gives a lane the 16 bits of DST as they are, and zeros above them."""
    load = VectorUnit.handle_sfpload

    def load_in_any_mode(self, instruction, thread, arguments):
        if arguments["instr_mod0"] != VectorUnit.MOD0_FMT_UINT16:
            return load(self, instruction, thread, arguments)
        register = self.lregs[arguments["lreg_ind"]]
        for lane in filter(self.isLaneEnabled, range(32)):
            register[lane] = 0
        return load(self, instruction, thread, {**arguments, "instr_mod0": VectorUnit.MOD0_FMT_LO16_ONLY})

    VectorUnit.handle_sfpload = load_in_any_mode
