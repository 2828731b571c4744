"""Writing LLVM IR: the builder, vector maths, and formulas."""
