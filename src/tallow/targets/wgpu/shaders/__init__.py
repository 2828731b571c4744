"""The shaders, one family per file. Each function writes one dispatch."""
