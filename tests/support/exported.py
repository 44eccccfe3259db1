"""Small PyTorch models as ONNX files, with PyTorch's results."""

import warnings

import numpy as np
import torch

from support import modules

CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A dozen chained sums of up to a hundred f32 terms of size 1, each addition off by 2**-24."""
INPUTS = {"Block": (2, 19, 48), "Convolutions": (2, 3, 11, 13)}


def exported(name, folder):
    """The file, its input `x`, and its result."""
    torch.manual_seed(0)
    module, x = getattr(modules, name)().eval(), torch.randn(INPUTS[name])
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), folder / "model.onnx", dynamo=False, opset_version=20, input_names=["x"])
        return folder / "model.onnx", x.numpy(), module(x).numpy()


def weights_in(folder):
    with np.load(folder / "weights.npz") as archive:
        return dict(archive)
