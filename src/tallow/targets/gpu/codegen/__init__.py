"""A typed builder of GPU kernels. Each back end renders the programs that it records."""
