"""The passes, in the order in which they run."""

from tallow.ops.refolding import expand_conversions, widen_halves
from tallow.passes.fold_padding import fold_padding
from tallow.passes.fold_scales import fold_scales
from tallow.passes.fuse_attention import fuse_attention
from tallow.passes.fuse_epilogues import fuse_epilogues
from tallow.passes.fuse_gelu import fuse_gelu
from tallow.passes.fuse_norms import fuse_norms
from tallow.passes.fuse_pointwise import fuse_pointwise
from tallow.passes.fuse_quantized import fuse_quantized
from tallow.passes.hoist_products import hoist_products
from tallow.passes.keep_packed import keep_packed
from tallow.passes.lift_pointwise import lift_pointwise
from tallow.passes.note_missed_work import note_float_layers, note_repeated_work
from tallow.passes.recast_convolutions import recast_convolutions
from tallow.passes.share_key_heads import share_key_heads
from tallow.passes.simplify import simplify

INTEGER_PASSES = (fuse_quantized,)  # These go first, for a device with integer kernels.
PASSES = (
    keep_packed,
    widen_halves,
    note_float_layers,
    expand_conversions,
    simplify,
    fuse_norms,
    fuse_gelu,
    fuse_attention,
    share_key_heads,
    fold_padding,
    fold_scales,
    hoist_products,
    recast_convolutions,
    fuse_pointwise,
    lift_pointwise,
    fuse_epilogues,
    note_repeated_work,
)
