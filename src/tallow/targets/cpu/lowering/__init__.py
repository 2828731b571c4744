"""Turns an optimised graph into steps. `rules` is the way in; a saved plan imports only what it names."""
