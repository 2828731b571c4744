"""Lazy tensors: they record ops, and run them as one graph when a value is needed."""
