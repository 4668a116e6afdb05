"""The notebooks as they are stored. `make notebooks` executes them."""

import ast
import json
import re

import pytest

import jaxops
from tests.support.manual import PAGES, ROOT, broken_links

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(path.name for path in FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("name", NOTEBOOKS)


def cells(name, kind):
    notebook = json.loads((FOLDER / name).read_text("utf-8"))
    return [cell for cell in notebook["cells"] if cell["cell_type"] == kind]


def source(name, kind):
    return "\n".join("".join(cell["source"]) for cell in cells(name, kind))


def outputs(name):
    return [output for cell in cells(name, "code") for output in cell["outputs"]]


@each_notebook
def test_the_outputs_are_those_of_one_whole_run(name):
    counts = [cell["execution_count"] for cell in cells(name, "code")]
    assert counts == list(range(1, len(counts) + 1))
    assert not [output for output in outputs(name) if output["output_type"] == "error"]


@each_notebook
def test_the_outputs_hold_no_warning_path_or_address(name):
    for output in outputs(name):
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert output.get("name") != "stderr", text
        assert not re.search(r"Warning|https?://|(?<![\w.])/\w+/|[A-Z]:\\", text), text


@each_notebook
def test_there_are_pictures_and_they_are_small(name):
    pictures = [
        output["data"]["image/png"] for output in outputs(name) if "image/png" in output.get("data", ())
    ]
    assert pictures
    assert max(len("".join(picture)) for picture in pictures) < 200_000


@each_notebook
def test_it_is_listed_and_its_links_lead_somewhere(name):
    assert f"({name})" in PAGES["notebooks/README.md"]
    assert not list(broken_links(source(name, "markdown"), FOLDER))


@pytest.mark.parametrize("name", [*NOTEBOOKS, *sorted(path.name for path in FOLDER.glob("*.py"))])
def test_only_the_public_interface_is_used(name):
    code = source(name, "code") if name in NOTEBOOKS else (FOLDER / name).read_text("utf-8")
    assert not re.search(r"from jaxops|import jaxops\.|import jaxops as", code)
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute):
            assert not re.match(r"_[a-z]", node.attr), ast.unparse(node)
            assert ast.unparse(node.value) != "jaxops" or node.attr in jaxops.__all__, ast.unparse(node)
