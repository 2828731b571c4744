"""Runs lowered graphs: device memory, command buffers, and the queue."""
