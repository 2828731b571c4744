"""Runs what any front end builds, as a `Function` on a device."""
