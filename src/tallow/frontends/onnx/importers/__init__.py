"""One function per ONNX op, one module per family. `registry.FAMILIES` lists the modules."""
