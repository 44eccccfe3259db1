"""The `flow` dialect: a Program, in which every transfer, buffer and wait is explicit.

A finished Program declares its tensors, buffers and semaphores, then holds one `flow.engine` for each
kind of engine. All instances of a level run the same code, and know where they are from the variables
`LEVEL.x` and `LEVEL.y`. `flow.load`, `flow.store` and `flow.merge` exist only between passes.

    records, attributes     what the operations hold
    control                 declarations, engines, loops and tests
    synchronization         queues and semaphores
    transfers               reads, writes, copies and sends
    compute                 groups, masks and fences
    placeholders            loads, stores and merges that are not yet routed
    program                 the whole, and its verifier
"""

from meshfold.ir.flow.attributes import (
    BufferAttr,
    CountsAttr,
    EngineAttr,
    HomeAttr,
    OptionsAttr,
    PeersAttr,
    RunWalkAttr,
    SemaphoreAttr,
    SettingAttr,
    SlotAttr,
    SpanAttr,
    StepAttr,
    TileWalkAttr,
)
from meshfold.ir.flow.compute import (
    ComputeOp,
    ConfigureOp,
    FenceOp,
    FillOp,
    InterleaveOp,
    MaskOp,
    OverlapOp,
    PackOp,
    PadOp,
    StepOp,
    UnpackOp,
    unpacked_from,
)
from meshfold.ir.flow.control import BufferOp, EngineOp, ForOp, IfOp, Scope, SemaphoreOp, Statement, TensorOp, when
from meshfold.ir.flow.placeholders import ExchangeOp, LoadOp, MergeOp, SiteOp, SpreadOp, StoreOp
from meshfold.ir.flow.program import Flow, Program, slots_of
from meshfold.ir.flow.records import (
    Buffer,
    Engine,
    Extent,
    Options,
    Peers,
    PlacedTensor,
    Semaphore,
    Slot,
    Span,
    overlays,
    substituted,
)
from meshfold.ir.flow.synchronization import AcquireOp, CountingOp, PopOp, PushOp, ReserveOp, SignalOp, WaitOp
from meshfold.ir.flow.transfers import (
    AwaitOp,
    CollectOp,
    CopyInOp,
    CopyOutOp,
    PeerTransferOp,
    ReadOp,
    SendOp,
    StagedTransferOp,
    TensorTransferOp,
    WriteOp,
)

__all__ = [
    "AcquireOp",
    "AwaitOp",
    "Buffer",
    "BufferAttr",
    "BufferOp",
    "CollectOp",
    "ComputeOp",
    "ConfigureOp",
    "CopyInOp",
    "CopyOutOp",
    "CountingOp",
    "CountsAttr",
    "Engine",
    "EngineAttr",
    "EngineOp",
    "ExchangeOp",
    "Extent",
    "FenceOp",
    "FillOp",
    "Flow",
    "ForOp",
    "HomeAttr",
    "IfOp",
    "InterleaveOp",
    "LoadOp",
    "MaskOp",
    "MergeOp",
    "Options",
    "OptionsAttr",
    "OverlapOp",
    "PackOp",
    "PadOp",
    "PeerTransferOp",
    "Peers",
    "PeersAttr",
    "PlacedTensor",
    "PopOp",
    "Program",
    "PushOp",
    "ReadOp",
    "ReserveOp",
    "RunWalkAttr",
    "Scope",
    "Semaphore",
    "SemaphoreAttr",
    "SemaphoreOp",
    "SendOp",
    "SettingAttr",
    "SignalOp",
    "SiteOp",
    "Slot",
    "SlotAttr",
    "Span",
    "SpanAttr",
    "SpreadOp",
    "StagedTransferOp",
    "Statement",
    "StepAttr",
    "StepOp",
    "StoreOp",
    "TensorOp",
    "TensorTransferOp",
    "TileWalkAttr",
    "UnpackOp",
    "WaitOp",
    "WriteOp",
    "overlays",
    "slots_of",
    "substituted",
    "unpacked_from",
    "when",
]
