"""Runs lowered graphs: device memory, submissions, and the queue."""
