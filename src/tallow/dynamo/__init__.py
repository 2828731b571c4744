"""The back end of `torch.compile(module, backend="tallow")`, which PyTorch finds by its entry point."""
