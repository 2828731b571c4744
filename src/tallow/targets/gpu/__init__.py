"""What every GPU back end shares: kernels on a typed builder, their lowering, and the executor."""
