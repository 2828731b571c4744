"""The CPU back end: kernels generated through llvmlite, and the threads that run them."""
