"""The examples in the manual and in docstrings run, and print their documented output."""

import doctest
import importlib
import inspect
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gricean.inference
import gricean.models
import matplotlib.pyplot as plt
import pytest
from gricean.inference import Model, limits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = [
    module.name
    for package in (gricean.inference, gricean.models)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
]
WEBPPL = shutil.which("webppl")
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@pytest.mark.slow
@parametrize_pages
@pytest.mark.filterwarnings("ignore::gricean.inference.FitWarning", "ignore:::arviz", "ignore:::arviz_stats")
def test_examples_print_their_documented_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "paths", limits.paths)
    scope = {"__name__": "__main__"}
    for block in extract_code_blocks(page, "python"):
        run_example(block, scope)
    plt.close("all")


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_example(block, scope, file="example"):
    """A comment beside a `print` must show what it prints, up to spacing."""
    printed = {}
    scope["print"] = lambda *values: printed.update({sys._getframe(1).f_lineno: " ".join(map(str, values))})
    exec(compile(block, file, "exec"), scope)
    for number, line in enumerate(block.splitlines(), 1):
        if output_comment := re.fullmatch(r"\s*print\(.*\)  # (.*)", line):
            assert " ".join(printed[number].split()) in output_comment[1].split(": ")


def test_incorrect_documented_output_is_detected():
    run_example("print(1 / 4)  # a quarter: 0.25", {})
    with pytest.raises(AssertionError):
        run_example("print(1 / 4)  # 0.255", {})


@pytest.mark.slow
def test_memo_output_matches_the_gricean_examples(tmp_path):
    pytest.importorskip("memo")
    page = ROOT / "docs" / "guides" / "from-memo.md"
    imports, *gricean_blocks = extract_code_blocks(page, "python")
    scope = {"__name__": "__main__"}
    run_example(imports, scope)
    for i, (memo_block, gricean_block) in enumerate(
        zip(extract_code_blocks(page, "python memo"), gricean_blocks, strict=True)
    ):
        # memo reads a model's source from its file.
        (file := tmp_path / f"example_{i}.py").write_text(memo_block, encoding="utf-8")
        run_example(memo_block, scope, str(file))
        assert memo_block.rpartition("  # ")[2] == gricean_block.rpartition("  # ")[2]


@pytest.mark.slow
@pytest.mark.skipif(not WEBPPL, reason="WebPPL is not on PATH")
def test_webppl_examples_print_their_documented_output(tmp_path):
    program = ";\n".join(extract_code_blocks(ROOT / "docs" / "guides" / "from-webppl.md", "js"))
    (file := tmp_path / "examples.wppl").write_text(program, encoding="utf-8")
    run = subprocess.run([WEBPPL, file, "--random-seed", "0"], capture_output=True, text=True, check=True)
    # The last line is the program's value.
    assert run.stdout.splitlines()[:-1] == re.findall(r"  // (.*)", program)


@parametrize_pages
def test_link_targets_and_anchors_exist(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def read_api_index(page_name):
    """Return the path to which each name of an API page links."""
    page = ROOT / "docs" / "reference" / page_name
    entries = re.findall(r"^\| \[`(\w+)`\]\((.*?)\)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {name: (page.parent / target).resolve() for name, target in entries}


def test_api_index_links_each_public_name_to_its_definition():
    values = {name: getattr(gricean.inference, name) for name in gricean.inference.__all__}
    expected = {name: Path(inspect.getmodule(value).__file__).resolve() for name, value in values.items()}
    assert read_api_index("api.md") == expected


def test_api_index_lists_each_bundled_module():
    modules = {module.name for module in pkgutil.iter_modules(gricean.models.__path__)}
    assert read_api_index("api-models.md").keys() == modules - {"command"}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
def test_doctests_pass(name):
    module = importlib.import_module(name)
    doctests = doctest.DocTestFinder().find(module)
    models = [x for x in vars(module).values() if isinstance(x, Model) and x.__module__ == name]
    assert {x.__doc__ for x in models if ">>>" in (x.__doc__ or "")} <= {test.docstring for test in doctests}
    assert not any(doctest.DocTestRunner().run(test).failed for test in doctests)
