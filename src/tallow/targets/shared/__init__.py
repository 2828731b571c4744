"""The parts of lowering that are the same on every back end."""
