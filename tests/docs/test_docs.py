"""The README, the manual and the docstrings: their examples run, and what they point to exists."""

import doctest
import inspect
import re
import shlex
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._cli import command as _cli
from tests.support.manual import FENCED, MANUAL, PAGES, ROOT, broken_links, python_of
from tests.support.marks import in_ci

pytestmark = pytest.mark.usefixtures("quick_compiles")

PUBLIC = {
    name: getattr(module, name)
    for module in (jaxops, jaxops.compat)
    for name in module.__all__
    if name != "compat"
}


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if python_of(text)])
@in_ci
def test_the_examples_run(page, subprocess_env):
    script = python_of(PAGES[page])
    if "jax_num_cpu_devices" in script:  # That can be set only before jax's first use.
        env = subprocess_env | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=600)
    else:
        exec(compile(script, ROOT / page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("name", [name for name, member in PUBLIC.items() if ">>>" in str(member.__doc__)])
def test_the_docstrings_examples_give_what_they_show(name):
    names = {"jax": jax, "jnp": jnp, "jaxops": jaxops}
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, None)
    results = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE).run(examples)
    assert results.attempted and not results.failed


def test_the_commands_shown_are_accepted():
    targets = " ".join(re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text("utf-8"), re.M)).split()
    text = "\n".join(PAGES.values())
    shell = "".join(code for language, code in FENCED.findall(text) if language == "sh").replace("\\\n", "")
    for target in re.findall(r"`make ([a-z-]+)", text) + re.findall(r"^make ([a-z-]+)", shell, re.M):
        assert target in targets
    commands = re.findall(r"^jaxops ([^\[\n]*)$", shell, re.M)  # One with brackets is a synopsis.
    assert commands
    for command in commands:
        _cli._parser().parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    assert not list(broken_links(PAGES[page], (ROOT / page).parent))


def test_the_readme_lists_every_page():
    assert not [page for page in MANUAL if f"]({page})" not in PAGES["README.md"]]


def test_the_manual_covers_every_public_name():
    manual = "\n".join(PAGES[page] for page in MANUAL)
    assert not [name for name in PUBLIC if not re.search(rf"`(with )?(jaxops\.)?{name}\b", manual)]


def test_the_signatures_shown_are_the_real_ones():
    """A signature may leave out the options that the rules for all operators describe."""
    shown = re.findall(r"`(\w+)\(([^`]*\*,[^`]*)\)`", "\n".join(PAGES.values()))
    assert shown
    for name, arguments in shown:
        if name in PUBLIC:
            names = re.findall(r"(?:^|,\s+)(\w+)", arguments)
            real = inspect.signature(PUBLIC[name]).parameters
            assert names == [
                word for word in real if word in names or word not in ("layer", "implementation")
            ]
