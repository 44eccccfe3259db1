"""Runs ttnn's own matmul once, as meshfold's benchmark sets it: ttnn_matmul.py M K N ACCUMULATE."""

import sys

import numpy as np
import ttnn

m, k, n = map(int, sys.argv[1:4])
device, random = ttnn.open_device(device_id=0), np.random.default_rng(0)
a, b = (
    ttnn.Tensor(random.standard_normal(shape).ravel().tolist(), shape, ttnn.bfloat16, ttnn.TILE_LAYOUT, device)
    for shape in ((m, k), (k, n))
)
settings = ttnn.WormholeComputeKernelConfig(
    math_fidelity=ttnn.MathFidelity.HiFi2, fp32_dest_acc_en=sys.argv[4] == "f32", packer_l1_acc=True
)
product = np.reshape(ttnn.matmul(a, b, compute_kernel_config=settings).cpu().to_list(), (m, n))
expected = np.array(a.cpu().to_list()) @ np.array(b.cpu().to_list())
sys.exit(int(not np.linalg.norm(product - expected) < 2**-5 * np.linalg.norm(expected)))
