"""The package's imports point one way, and a name has one meaning. These only parse the source."""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path

import networkx as nx

ROOT = Path(__file__).parents[1]
FOLDERS = {"slotfuse": "python/slotfuse", "slotfuse.triton_kernels": "triton_kernels"}

# The table of docs/architecture.md, from the top. A module of the package's top level that is not
# listed holds a rule which several layers share, and is below them all.
LAYERS = ["__main__", "cli", "training", "testing", "hf", "patching", "models", "nn", "fla", "ops"]
LAYERS += ["triton_kernels", "reference"]

MODELS = ("slotfuse.models.cdm", "slotfuse.models.conveyer", "slotfuse.models.n_transformer")
OP_LAYERS = tuple(f"slotfuse.{x}" for x in ("nn", "ops", "reference", "testing", "triton_kernels"))


@cache
def sources():
    """The syntax tree of each module, by its full name."""
    trees = {}
    for package, folder in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            name = ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
            trees[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    del trees["slotfuse.graph"]  # only the name under which old pickles look for `Graph`
    return trees


def import_graph(trees):
    """Every import counts, also one inside a function or under TYPE_CHECKING."""
    graph = nx.DiGraph()
    for module, tree in trees.items():
        for node in ast.walk(tree):
            targets = []
            if isinstance(node, ast.Import):
                targets = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                members = [f"{node.module}.{alias.name}" for alias in node.names]
                targets = [member if member in trees else node.module for member in members]
            graph.add_edges_from((module, target) for target in targets if target in trees)
    return graph


def first_cycle(trees):
    return next(nx.simple_cycles(import_graph(trees)), None)


def depth(module):
    layer = module.split(".")[1]
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def parent(module):
    return module.rpartition(".")[0]


def test_no_imports_form_a_cycle():
    assert first_cycle(sources()) is None


def test_a_hidden_cycle_would_be_found():
    texts = {
        "p.a": "def f():\n    from p import b",
        "p.b": "if TYPE_CHECKING:\n    from p.c import C",
        "p.c": "import p.a",
    }
    assert set(first_cycle({name: ast.parse(text) for name, text in texts.items()})) == set(texts)


def test_imports_point_down_the_layers():
    edges = [edge for edge in import_graph(sources()).edges if "slotfuse" not in edge]
    assert [(module, target) for module, target in edges if depth(target) < depth(module)] == []


def test_modules_share_a_name_only_if_they_share_a_subject():
    """One op may have a file in each layer, and each model its own version of a part or an op."""
    namesakes = defaultdict(list)
    for module in sources():
        if parent(module) != "slotfuse.patching.families":  # each is named after what it patches
            namesakes[module.rpartition(".")[2]].append(module)
    clashes = [
        modules
        for modules in namesakes.values()
        if len(modules) > 1
        and not all(parent(module) in (*OP_LAYERS, *MODELS) for module in modules)
    ]
    assert clashes == []


def test_classes_share_a_name_only_if_each_model_has_its_own():
    homes = defaultdict(list)
    for module, tree in sources().items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    homes["RotaryEmbedding"].remove("slotfuse.models.conveyer.rotary")  # the name is its author's
    clashes = {
        name: modules
        for name, modules in homes.items()
        if len(modules) > max(1, len({parent(module) for module in modules} & set(MODELS)))
    }
    assert clashes == {}
