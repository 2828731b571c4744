"""What a job has left in its output folder."""

from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image


def finished(folder):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).glob("[!.]*")}


def results(folder):
    """Each picture's pixels, or each row. A doubled row appears twice."""
    found = []
    for path in sorted(Path(folder).glob("[!.]*")):
        if path.suffix == ".parquet":
            found += pq.ParquetFile(path).read().to_pylist()
        else:
            with Image.open(path) as image:
                found.append((path.name, image.tobytes()))
    return found
