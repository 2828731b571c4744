"""What every other package speaks: sizes, types, scalar formulas, graphs and errors."""
