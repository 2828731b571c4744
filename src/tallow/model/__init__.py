"""`Model` and `load`: names, checks of feeds, `explain` and `map`, above a `runtime.Function`."""
