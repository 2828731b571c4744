"""The kinds of file that jobs read, known without importing their libraries."""

from __future__ import annotations

PICTURES = {
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".jfif": "JPEG",
    ".png": "PNG",
    ".webp": "WEBP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".bmp": "BMP",
}
ARRAYS = (".npy", ".npz")
