"""Published models, exported from PyTorch and compared with onnxruntime. All of it is `slow`."""
