"""Layers written in terms of the primitives, for every front end to share."""
