"""From ONNX and from PyTorch to the graph."""
