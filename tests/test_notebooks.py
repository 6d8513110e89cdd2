"""The notebooks run from top to bottom, and are committed with outputs that contain no errors or warnings."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from quick_jit import OPTIONS

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)
HAS_NEURAL_EXTRA = all(map(find_spec, ["huggingface_hub", "onnxruntime", "optax", "tokenizers"]))


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    """Return the outputs of cells and of widgets, since a slider captures its callback's exceptions."""
    widgets = [
        widget_model
        for saved in notebook.metadata.get("widgets", {}).values()
        for widget_model in saved["state"].values()
    ]
    output_containers = [*get_code_cells(notebook), *(widget["state"] for widget in widgets)]
    return [output for container in output_containers for output in container.get("outputs", [])]


def get_error_outputs(notebook):
    return [output for output in outputs(notebook) if output["output_type"] == "error"]


def count_figures(notebook):
    return [
        sum("image/png" in output.get("data", {}) for output in cell.outputs)
        for cell in get_code_cells(notebook)
    ]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One kernel for all the notebooks, as most of them run in less time than the imports take."""
    # With empty `kernel_dirs`, "python3" is this interpreter, regardless of the installed kernels.
    kernel = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    assert kernel.kernel_spec.argv[0] == sys.executable
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"} | {
        "GRICEAN_QUICK": "1",
        "IPYTHONDIR": str(tmp_path_factory.mktemp("ipython")),
        "XLA_FLAGS": " ".join(f"--{name}={value}".lower() for name, value in OPTIONS.items()),
    }
    client = NotebookClient(nbformat.v4.new_notebook(), kernel, timeout=300, shutdown_kernel="immediate")
    with client.setup_kernel(cwd=NOTEBOOK_DIRECTORY, env=environment, cleanup_kc=True):
        yield client


@pytest.mark.slow
@parametrize_notebooks
def test_notebook_runs(path, client):
    if "neural" in path.stem and not HAS_NEURAL_EXTRA:
        pytest.skip("the neural extra is not installed")
    notebook = client.nb = nbformat.read(path, as_version=4)
    committed_figure_counts = count_figures(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    client.execute(cleanup_kc=False)
    del notebook.cells[0]
    assert not get_error_outputs(notebook)
    assert count_figures(notebook) == committed_figure_counts


@parametrize_notebooks
def test_notebook_is_committed_with_clean_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    cells = get_code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(count_figures(notebook)) and not get_error_outputs(notebook)
    assert not [output for output in outputs(notebook) if output.get("name") == "stderr"]
    assert "widgets" not in notebook.metadata and not any("execution" in cell.metadata for cell in cells)


@pytest.mark.slow
@parametrize_notebooks
def test_notebook_links_to_files_that_exist(path):
    prose = "\n".join(
        cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "markdown"
    )
    links = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert links and [link for link in links if not (NOTEBOOK_DIRECTORY / link).exists()] == []
