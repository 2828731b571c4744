"""Honest time: the timer, the profiler and its reports, and benchmarks beside other runtimes."""
