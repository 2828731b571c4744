"""From other formats to programs."""
