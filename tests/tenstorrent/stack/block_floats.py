"""Teaches wolfpine 2.2 to unpack and pack bfp8 and bfp4, by way of bf16.

A tile of either is 64 exponents, then 1024 lanes of a sign and a magnitude. Each 16 lanes share an exponent.
"""

from contextlib import contextmanager

import numpy as np
from framework.pe.tensix.backends.backend_base import DataFormat, TensixBackendUnit
from framework.pe.tensix.backends.packer import PackerUnit
from framework.pe.tensix.backends.unpacker import UnPackerUnit

EXPONENTS, GROUP = 64, 16
BITS, BF16 = {DataFormat.BFP8_b: 8, DataFormat.BFP4_b: 4}, DataFormat.BF16


@contextmanager
def memory_replaced(unit, stand_in):
    memory, unit.backend.addressable_memory = unit.backend.addressable_memory, stand_in
    try:
        yield
    finally:
        unit.backend.addressable_memory = memory


def widened(exponents, lanes, bits):
    scales = np.repeat(np.frombuffer(exponents, np.uint8), GROUP).astype(int) - 127 - 6
    lanes = np.frombuffer(lanes, np.uint8)
    if bits == 4:
        lanes = np.stack([lanes << 4, lanes & 0xF0], -1).ravel()
    values = np.ldexp(np.where(lanes & 0x80, -1.0, 1.0) * (lanes & 0x7F), scales).astype("<f4")
    return (values.view("<u4") >> 16).astype("<u2").tobytes()


def narrowed(group, bits):
    wide = np.frombuffer(group, "<u2").astype(int)
    exponents = wide >> 7 & 0xFF
    scaled = np.ldexp(np.where(exponents, wide & 0x7F | 0x80, 0), exponents - exponents.max() + bits - 9)
    magnitudes = np.minimum(np.floor(scaled + 0.5), 2 ** (bits - 1) - 1).astype(int)
    lanes = np.where(magnitudes, wide >> 15 << (bits - 1), 0) | magnitudes
    return bytes([exponents.max()]), bytes((lanes if bits == 8 else lanes[::2] | lanes[1::2] << 4).tolist())


class _Bytes:
    def __init__(self, content):
        self.content = content

    def read(self, address, size):
        return self.content[address : address + size]


class _Narrowing:
    """L1, as a packer sees it: its exponents and its lanes go to two streams."""

    def __init__(self, unit, bits):
        self.unit, self.bits, self.memory, self.group = unit, bits, unit.backend.addressable_memory, b""

    def write(self, address, datum):
        stream = self.unit.stream
        if stream.next_exponent is None:
            stream.next_exponent, stream.next_lane = address, address + 16 * stream.exponent_section
        self.group += bytes(datum)
        if len(self.group) == 2 * GROUP:
            exponent, lanes = narrowed(self.group, self.bits)
            self.memory.write(stream.next_exponent, exponent)
            self.memory.write(stream.next_lane, lanes)
            stream.next_exponent, stream.next_lane, self.group = (
                stream.next_exponent + 1,
                stream.next_lane + len(lanes),
                b"",
            )


def _unpack():
    locate, decode = UnPackerUnit.generate_input_addresses_and_sizes, UnPackerUnit.read_unpack_state
    perform = UnPackerUnit.perform_unpack_state

    def locate_and_remember(self, *args):
        found = locate(self, *args)
        self.first_group = found[4]
        return found

    def decode_with_group(self, *args):
        return decode(self, *args) | {"first_group": self.first_group}

    def perform_widened(self, thread, state):
        if not (bits := BITS.get(state["inDataFormat"])):
            return perform(self, thread, state)
        memory, first, count = self.backend.addressable_memory, state["first_group"], state["inputNumDatums"]
        tile = state["inAddr_Datums"] - first * GROUP * state["datumSizeBytes"]
        exponents = memory.read(tile + first, count // GROUP)
        lanes = memory.read(tile + EXPONENTS + first * GROUP * bits // 8, count * bits // 8)
        wide = {"inAddr_Datums": 0, "datumSizeBytes": 2, "rowStride": 2 * state["unpackRowWidth"]}
        with memory_replaced(self, _Bytes(widened(bytes(exponents), bytes(lanes), bits))):
            return perform(self, thread, state | wide | {"inDataFormat": BF16, "outDataFormat": BF16})

    UnPackerUnit.generate_input_addresses_and_sizes = locate_and_remember
    UnPackerUnit.read_unpack_state, UnPackerUnit.perform_unpack_state = decode_with_group, perform_widened


def _pack(configured):
    pack, begin, convert = PackerUnit.handle_pacr, PackerUnit.edge_masks_for_pacr, PackerUnit.formatConversion

    def pack_narrowed(self, instruction, thread, arguments):
        state = self.backend.getThreadConfigValue(thread, "CFG_STATE_ID_StateID")
        if not (bits := BITS.get(configured(self, state, "THCON_SEC0_REG1_Out_data_format"))):
            return pack(self, instruction, thread, arguments)
        for number, stream in enumerate(self.packerI):
            if stream.datastreamNeedsNewAddr:
                key = self.getIPackerConfig(number, 4, 1, 8) + "Exp_section_size"
                stream.next_exponent, stream.exponent_section = None, configured(self, state, key)
        with memory_replaced(self, _Narrowing(self, bits)):
            return pack(self, instruction, thread, arguments)

    def begin_stream(self, state, number):
        self.stream = self.packerI[number]
        return begin(self, state, number)

    PackerUnit.handle_pacr, PackerUnit.edge_masks_for_pacr = pack_narrowed, begin_stream
    PackerUnit.formatConversion = lambda self, state, source, *rest: convert(
        self, state, BF16 if source in BITS else source, *rest
    )


def add_block_floats():
    configured = TensixBackendUnit.getConfigValue

    def configured_as_bf16(self, state, key, *args, **kwargs):
        value = configured(self, state, key, *args, **kwargs)
        is_format = key.startswith("ALU_FORMAT_SPEC") or (isinstance(self, PackerUnit) and "Out_data_format" in key)
        return int(BF16) if is_format and value in BITS else value

    TensixBackendUnit.getConfigValue = configured_as_bf16
    _unpack()
    _pack(configured)
