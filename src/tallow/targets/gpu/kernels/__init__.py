"""The kernels, one family per file. Each function gives one launch."""
