"""From ONNX, PyTorch, Hugging Face and StableHLO to the graph."""
