"""Graph-to-graph rewrites that every back end gains from, one per file. `pipeline` orders them."""

from tallow.ir.graph import Graph


def optimize(graph: Graph, *, integers: bool = False) -> None:
    """Rewrites `graph` in place. Constants were folded when it was built, apart from conversions."""
    from tallow.passes.pipeline import INTEGER_PASSES, PASSES  # A saved plan needs none of them.

    for rewrite in INTEGER_PASSES * integers + PASSES:
        rewrite(graph)
        graph.prune()
