"""What one model may ask for. Each limit is well above what real models need."""

from __future__ import annotations

from tallow.errors import over_limit
from tallow.ir.sizes import Shape

MAX_NODES = 500_000  # With subgraphs, and with every call of a function expanded.
MAX_NESTING = 48  # Subgraphs and function calls inside one another.
MAX_RANK = 32
MAX_ELEMENTS = 2**34  # In one tensor.
MAX_SPARSE_ELEMENTS = 2**28  # In all sparse tensors together, once they are made dense.
MAX_WINDOW = 2**24  # Cells in a window; also any stride, dilation or padding of one.
MAX_FILTER = 2**22  # Elements in one Fourier transform, generated window or mel matrix.
MAX_PARTS = 2**16  # Tensors that one node splits its input into, while the graph is built.
MAX_COLUMNS = 2**24  # Targets of a tree ensemble, or columns that a map is spread over.


def check_shape(shape: Shape, what: str = "a tensor") -> None:
    if len(shape) > MAX_RANK:
        raise over_limit(f"{what} has {len(shape)} axes", MAX_RANK)
    elements = 1
    for size in shape:
        if isinstance(size, int) and size > 1:  # An empty tensor's other axes still reach strides.
            elements *= size
    if elements > MAX_ELEMENTS:
        raise over_limit(f"{what} of shape {list(shape)} has too many elements", MAX_ELEMENTS)
