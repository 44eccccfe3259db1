"""Adapts wolfpine to ttnn 0.62, which speaks an older dialect of the simulator's protocol.

If $CYCLES_FILE is set, the cores of each launch start on one cycle, and the cycles until the last is
done are appended to that file.
"""

import os
from importlib import import_module

import pynng
from framework.bridge import Device, Transport, protocol
from framework.network.tt_noc import NUI, conv_to_uint32

CYCLES_PER_POLL = 10
GO = 0x80


def listen_instead_of_dialling():
    pair = pynng.Pair1
    pynng.Pair1 = lambda dial: pair(listen=dial)


def accept_an_empty_multicast_exclusion():
    """Blackhole's firmware clears NOC_BRCST_EXCLUDE, a register that wolfpine lacks."""
    write = NUI.write

    def write_known(self, address, value, size=None):
        if not (address < 0x2000 and address % 0x800 == 0x2C and conv_to_uint32(value) == 0):
            write(self, address, value, size)

    NUI.write = write_known


def translate_resets(chip):
    """The driver sends resets to physical coordinates, and all else to translated ones."""
    aliases, _, workers = import_module(f"framework.sim.{chip}.coords").wire_conventions()
    translated = {physical: alias for alias, physical in aliases.items() if physical in workers}
    handle = Transport._handle

    def handle_translated(self, fabric, request):
        if request.cmd in (protocol.CMD_RESET_ASSERT, protocol.CMD_RESET_DEASSERT):
            request.core = translated.get(request.core, request.core)
        return handle(self, fabric, request)

    Transport._handle = handle_translated


def count_cycles(path):
    devices, starts = [], []
    construct, handle = Device.__init__, Transport._handle

    def remember(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        devices.append(self)

    def launch(transport, fabric):
        device, cycles = devices[0], 0
        device._maybe_pump = lambda: None
        for start in starts:
            handle(transport, fabric, start)
        while any(fabric.read(start.core, start.address, 4)[3] for start in starts):
            device.tt_device.run(CYCLES_PER_POLL)
            cycles += CYCLES_PER_POLL
        del device._maybe_pump
        starts.clear()
        with open(path, "a") as file:
            print(cycles, file=file)

    def handle_counting(self, fabric, request):
        is_mailbox_write = request.cmd == protocol.CMD_WRITE and request.address < 0x1000 and len(request.data) == 4
        if is_mailbox_write and request.data[3] == GO:
            return starts.append(request)
        if starts and request.cmd == protocol.CMD_READ:
            launch(self, fabric)
        return handle(self, fabric, request)

    Device.__init__, Transport._handle = remember, handle_counting


def adapt(chip):
    os.environ["TT_SIM_NOC_TRANSLATION"] = "1"
    listen_instead_of_dialling()
    if chip == "blackhole":
        accept_an_empty_multicast_exclusion()
    translate_resets(chip)
    if "CYCLES_FILE" in os.environ:
        count_cycles(os.environ["CYCLES_FILE"])
