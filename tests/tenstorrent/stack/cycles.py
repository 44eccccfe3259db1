"""Counts wolfpine's cycles: the cores of each launch start on one cycle, and it ends when the last is done."""

from framework.bridge import Device, Transport, protocol

CYCLES_PER_POLL = 10
GO = 0x80
MAILBOX_END = 0x1000


def is_go_signal(request):
    is_mailbox_word = request.cmd == protocol.CMD_WRITE and request.address < MAILBOX_END and len(request.data) == 4
    return is_mailbox_word and request.data[3] == GO


def count_into(path):
    """Appends each launch's cycles to a file."""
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
        if is_go_signal(request):
            return starts.append(request)
        if starts and request.cmd == protocol.CMD_READ:
            launch(self, fabric)
        return handle(self, fabric, request)

    Device.__init__, Transport._handle = remember, handle_counting
