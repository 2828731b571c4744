"""The kernels, one family per file. Each states the arguments that it takes."""
