"""Reading and writing pictures without losing alpha, depth or colour."""

from tallow.support.extras import needs

with needs("images", "reading pictures"):
    import PIL  # noqa: F401
