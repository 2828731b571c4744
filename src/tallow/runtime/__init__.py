"""Runs programs and bare graphs on a device."""
