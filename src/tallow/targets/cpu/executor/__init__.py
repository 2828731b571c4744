"""Runs schedules: compiles their kernels, binds them to sizes and walks their steps on threads."""
