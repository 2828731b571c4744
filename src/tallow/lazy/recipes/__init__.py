"""What each tensor op adds to a graph. Sizes may be symbolic here, and are ints only for the shape rule."""
