"""Writing WGSL: the builder, tensors in bindings, and scalar formulas."""
