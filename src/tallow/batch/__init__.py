"""Whole jobs: pictures, tiling, batching, resuming and Ray."""
