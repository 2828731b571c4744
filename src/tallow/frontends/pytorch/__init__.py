"""PyTorch's ATen graphs to programs. Only `fx`, `eager` and `tensors` import torch."""
