"""The package's structure, beyond the layers that import-linter checks."""

import graphlib

import pytest

import tallow

grimp = pytest.importorskip("grimp")


def test_no_files_import_each_other_in_a_cycle():
    graph = grimp.build_graph(tallow.__name__, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300
