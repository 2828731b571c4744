"""Bytes to arrays, with no graph: protobuf, safetensors, PyTorch's files, and the hub that serves them."""
