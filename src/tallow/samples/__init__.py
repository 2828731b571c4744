"""From pictures, files and arrays to batches of feeds: what `Model.map` and the commands share."""
