"""The package's layering and installation."""

import ast
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A module may import only from its own layer and from earlier ones.
LAYERS = [
    {"connectors"},
    {"defaults", "errors", "options", "precision", "prefetch", "reporting"},
    {"storage", "ops"},
    {"processing"},
    {"vision"},
    {"language"},
    {"generation"},
    {"serialization"},
    {"model"},
    {"data"},
    {"training", "evaluation", "exporters"},
    {"extraction", "visualization", "demo", "cli", "__main__"},
]
# Every other module takes the parts that it uses, and not the whole model.
MODEL_IMPORTERS = {"training.run", "evaluation.evaluate", "exporters.export", "extraction", "visualization", "demo"}


def find_modules():
    """Return each module's path by its name within the package."""
    package = ROOT / "vlm_encoder"
    paths = {path.relative_to(package): path for path in package.rglob("*.py") if path != package / "__init__.py"}
    paths |= {path.relative_to(ROOT): path for path in (ROOT / "connectors").glob("*.py")}
    return {".".join(name.with_suffix("").parts).removesuffix(".__init__"): path for name, path in paths.items()}


def build_import_graph():
    """Lazy imports and imports inside functions count too."""
    modules = find_modules()
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parent = f"vlm_encoder.connectors.{node.module}" if node.level else node.module
                imported = [f"{parent}.{alias.name}" for alias in node.names]
            else:
                continue
            for target in (text.removeprefix("vlm_encoder.") for text in imported if text.startswith("vlm_encoder.")):
                graph[name].add(target if target in modules else target.rpartition(".")[0])
    return graph


def get_layer_index(module):
    (index,) = (index for index, layer in enumerate(LAYERS) if module.partition(".")[0] in layer)
    return index


def test_imports_follow_the_layers():
    edges = [(name, target) for name, targets in build_import_graph().items() for target in targets]
    assert ("model", "language.runner") in edges
    assert [edge for edge in edges if get_layer_index(edge[0]) < get_layer_index(edge[1])] == []


def test_imports_have_no_cycle():
    graph = build_import_graph()
    assert set(TopologicalSorter(graph).static_order()) == set(graph)  # raises CycleError


def test_only_entry_points_import_the_model():
    importers = {name for name, targets in build_import_graph().items() if "model" in targets}
    assert {name for name in importers if not name.startswith("cli.")} == MODEL_IMPORTERS


def test_pyproject_lists_every_package():
    expected = {f"vlm_encoder.{name}" for name, path in find_modules().items() if path.name == "__init__.py"}
    config = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert set(config["tool"]["setuptools"]["packages"]) == {"vlm_encoder", *expected}


def test_package_imports_beside_another_connectors_package(run_python, tmp_path):
    (tmp_path / "connectors").mkdir()
    (tmp_path / "connectors" / "__init__.py").write_text("OWNER = 'user'")
    script = "import connectors; from vlm_encoder import VisionLanguageModel as M; print(connectors.OWNER, M.__name__)"
    assert run_python("-c", script, cwd=tmp_path).split() == ["user", "VisionLanguageModel"]
