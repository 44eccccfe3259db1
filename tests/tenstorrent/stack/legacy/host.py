"""The host API of ttnn 0.81, as far as emitted code uses it, in terms of that of ttnn 0.62."""

import math
import os

import numpy as np


def worker_position(x, y):
    if os.environ["SIMULATED_CHIP"] == "wormhole":
        return x + 18, y + 18
    return x + (1 if x < 7 else 3), y + 2


class Interleaved:
    def __init__(self, tensor):
        assert not tensor.is_sharded()
        self.in_dram = tensor.memory_config().buffer_type.name == "DRAM"

    def get_compile_time_args(self):
        return [2 * self.in_dram]


def tensor_class(ttnn):
    native = ttnn.Tensor

    class Tensor:
        """The legacy constructor takes only four dimensions of whole tiles. Padding is NaN, to expose its misuse."""

        def __init__(self, values, shape, dtype, layout, device, memory=ttnn.DRAM_MEMORY_CONFIG):
            self.shape = tuple(shape)
            *stack, self.rows, self.columns = (1, 1, *shape)
            padding = [(0, 0), (0, -self.rows % 32), (0, -self.columns % 32)]
            filler = 0 if dtype in (ttnn.bfloat8_b, ttnn.bfloat4_b) else math.nan
            whole = np.pad(
                np.reshape(values, (math.prod(stack), self.rows, self.columns)), padding, constant_values=filler
            )
            self.native = native(whole.ravel().tolist(), [1, *whole.shape], dtype, layout, device, memory)

        def __getattr__(self, name):
            return getattr(self.native, name)

        def cpu(self):
            return self

        def to_list(self):
            whole = np.array(self.native.cpu().to_list()).reshape(tuple(self.native.shape))
            return whole[0, :, : self.rows, : self.columns].reshape(self.shape).tolist()

    return Tensor


def modernise(ttnn):
    kernel, semaphore, generic_op = ttnn.KernelDescriptor, ttnn.SemaphoreDescriptor, ttnn.generic_op
    tensor = ttnn.Tensor = tensor_class(ttnn)

    def kernel_without_arguments(*, core_ranges, **fields):
        corner = core_ranges.bounding_box().end
        return kernel(core_ranges=core_ranges, runtime_args=[[[]] * (corner.y + 1)] * (corner.x + 1), **fields)

    def filled_with(value):
        def make(shape, dtype, layout, device, memory):
            return tensor(np.full(tuple(shape), value), tuple(shape), dtype, layout, device, memory)

        return make

    ttnn.KernelDescriptor = kernel_without_arguments
    ttnn.SemaphoreDescriptor = lambda id, **fields: semaphore(**fields)
    ttnn.TensorAccessorArgs = Interleaved
    ttnn.MeshDevice.worker_core_from_logical_core = lambda _, core: ttnn.CoreCoord(*worker_position(core.x, core.y))
    ttnn.allocate_tensor_on_device, ttnn.zeros = filled_with(math.nan), filled_with(0.0)
    ttnn.reshape = lambda old, shape: tensor(old.to_list(), shape, old.dtype, old.layout, old.device())
    ttnn.generic_op = lambda tensors, program: generic_op([each.native for each in tensors], program)
