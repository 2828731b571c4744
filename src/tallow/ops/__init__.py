"""The primitive ops, one file per family, and the builder that front ends record them with."""
