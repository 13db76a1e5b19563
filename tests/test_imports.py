from graphlib import TopologicalSorter

import grimp


def test_modules_have_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too. `lint-imports` checks the layers of the packages."""
    graph = grimp.build_graph("streamloc", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 300
