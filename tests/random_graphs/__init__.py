"""Seeded random ONNX graphs, run natively and on the NumPy references. See `python -m random_graphs -h`."""
