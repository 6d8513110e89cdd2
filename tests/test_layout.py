"""The packages of the engine form layers, and the kernel imports no extension."""

import ast
import re
import subprocess
import sys
from annotationlib import Format
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from inspect import isclass, isfunction, signature
from pathlib import Path

import gricean.inference
import pytest
from without_extensions import EXTENSIONS

ROOT = Path(__file__).parents[1]
KERNEL = "_compat diagnostics options ir compiler sum_product distributions".split()  # noqa: SIM905
KERNEL += ["iteration", "memoization", "enumeration"]
LAYERS = [*KERNEL, *EXTENSIONS, "api"]
PATHS = {
    ".".join(["gricean", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path
    for directory in ("inference", "models")
    for path in sorted((ROOT / directory).rglob("*.py"))
}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in PATHS.items()}
ENGINE = [module for module in PATHS if module.startswith("gricean.inference.")]
CHOICE_MODULE = "gricean.inference.distributions.choice"


def get_layer(module):
    return module.split(".")[2]


def iterate_nodes(node, includes_annotations):
    """Walk the syntax tree. Unless `includes_annotations`, skip the imports that serve only annotations."""
    if includes_annotations or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from iterate_nodes(child, includes_annotations)


def find_imported_names(module, includes_annotations=True):
    """Return the full names that `module` imports from the project, also lazily."""
    package = module if PATHS[module].stem == "__init__" else module.rpartition(".")[0]
    names = []
    for node in iterate_nodes(TREES[module], includes_annotations):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{source}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith("gricean.")]


def find_dependencies(module, includes_annotations=True):
    """Return the modules that `module` imports, except the display code that `Choice` delegates to."""
    names = find_imported_names(module, includes_annotations)
    modules = {name if name in PATHS else name.rpartition(".")[0] for name in names}
    return {name for name in modules if not (module == CHOICE_MODULE and get_layer(name) == "display")}


def test_each_layer_imports_only_from_lower_layers():
    assert {get_layer(module) for module in ENGINE} == set(LAYERS)
    upward_imports = [
        (module, dependency)
        for module in ENGINE
        for dependency in find_dependencies(module)
        if LAYERS.index(get_layer(dependency)) > LAYERS.index(get_layer(module))
    ]
    assert upward_imports == []


def test_imports_have_no_cycle():
    dependencies = {module: find_dependencies(module, includes_annotations=False) for module in PATHS}
    order = TopologicalSorter(dependencies).static_order()
    assert set(order) == set(PATHS)


def test_models_use_only_public_names():
    models = [module for module in PATHS if module.startswith("gricean.models")]
    used = {name for module in models for name in find_imported_names(module)}
    public = {f"gricean.inference.{name}" for name in gricean.inference.__all__}
    assert used & public and {name for name in used if name.startswith("gricean.inference")} <= public


@pytest.mark.parametrize("module", [module for module in ENGINE if get_layer(module) != "_compat"])
def test_private_members_are_used_only_in_their_own_module(module):
    nodes = list(ast.walk(TREES[module]))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined_names = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    defined_names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined_names |= {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    private = {node.attr for node in attributes if re.match("_[^_]", node.attr)}
    # These are public interfaces of the standard library, although their names start with an underscore.
    assert private - defined_names <= {"_replace", "_asdict", "_make", "_fields", "_getframe"}
    assert [name for name in find_imported_names(module) if re.search(r"\._(?!_|compat\.)", name)] == []


@pytest.mark.slow
def test_no_extension_subclasses_a_kernel_class():
    kernel_classes = {
        f"{module}.{node.name}"
        for module in ENGINE
        for node in TREES[module].body
        if get_layer(module) in KERNEL and isinstance(node, ast.ClassDef)
        if not any(ast.unparse(base).startswith("Protocol") for base in node.bases)
    }
    subclassed = [
        (module, name)
        for module in ENGINE
        for name in kernel_classes.intersection(find_imported_names(module))
        for node in ast.walk(TREES[module])
        if get_layer(module) not in KERNEL and isinstance(node, ast.ClassDef)
        if name.rpartition(".")[2] in map(ast.unparse, node.bases) and not name.endswith("Error")
    ]
    assert kernel_classes and subclassed == []


@pytest.mark.parametrize("name", gricean.inference.__all__)
def test_public_docstrings_describe_their_arguments(name):
    value = getattr(gricean.inference, name)
    members = [member for key, member in vars(value).items() if key[0] != "_"] if isclass(value) else [value]
    assert value.__doc__
    for function in filter(isfunction, members):
        if function.__name__.endswith("process_message"):
            continue  # NumPyro documents the hooks of a handler.
        parameters = set(signature(function, annotation_format=Format.STRING).parameters) - {"self"}
        described = re.findall(
            r"\w+", " ".join(re.findall(r"^ +([\w*, ]+):", function.__doc__, re.MULTILINE))
        )
        assert parameters - {"args", "kwargs"} <= set(described), function.__qualname__


def test_each_module_has_a_docstring():
    assert [module for module in PATHS if not ast.get_docstring(TREES[module])] == []


def test_few_annotations_are_a_bare_any():
    nodes = [node for module in ENGINE for node in ast.walk(TREES[module])]
    annotations = [getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes]
    texts = [ast.unparse(annotation) for annotation in annotations if annotation]
    assert texts.count("Any") < 0.05 * len(texts)


@pytest.mark.slow
def test_finite_models_need_no_extension():
    names = ["values", "scalars", "python_values", "definitions", "side_effects", "nesting", "algorithms"]
    paths = [f"tests/engine/test_{name}.py" for name in names]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "without_extensions",
        "-p",
        "no:cacheprovider",
        *paths,
    ]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    counts = {outcome: int(count) for count, outcome in re.findall(r"(\d+) (passed|skipped)", run.stdout)}
    assert run.returncode == 0, run.stdout
    assert counts["passed"] > 10 * counts.get("skipped", 0)
