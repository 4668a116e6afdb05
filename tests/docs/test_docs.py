"""The README, the manual and the docstrings: their examples run, and what they point to exists."""

import doctest
import inspect
import os
import re
import shlex
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._cli import command as _cli
from tests.support.manual import (
    FENCED,
    FOR_USERS,
    PAGES,
    ROOT,
    broken_links,
    documented_by,
    pages,
    python_of,
    words_of,
)
from tests.support.marks import in_ci

pytestmark = pytest.mark.usefixtures("quick_compiles")

PUBLIC = {
    name: getattr(module, name)
    for module in (jaxops, jaxops.compat)
    for name in module.__all__
    if name != "compat"
}


def members_of_the_caches():
    sizes = dict(layers=1, sequences=1, max_len=8, kv_heads=1, head_dim=8)
    caches = jax.eval_shape(
        lambda: (jaxops.PagedKVCache.create(pages=1, **sizes), jaxops.KVCache.create(**sizes))
    )
    return {name for cache in caches for name in dir(cache) if not name.startswith("_")}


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
    assert "Examples:" in PUBLIC[name].__doc__  # The site shows them as code only under this heading.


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


def test_the_source_points_only_to_pages_that_exist():
    sources = pages("jaxops/**/*.py", "pallas_kernels/**/*.py", "reference/*.py", "tests/**/*.py")
    named = {page for text in sources.values() for page in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named and named <= set(PAGES)


@pytest.mark.parametrize(
    ("front", "pattern"),
    [
        ("README.md", "docs/*.md"),
        ("CONTRIBUTING.md", "docs/contributing/*.md"),
        ("docs/api/index.md", "docs/api/*.md"),
    ],
)
def test_each_front_page_lists_its_pages(front, pattern):
    links = {os.path.relpath(page, os.path.dirname(front) or ".") for page in pages(pattern) if page != front}
    assert links and not [link for link in links if f"]({link})" not in PAGES[front]]


def test_the_pages_for_users_have_at_most_12000_words():
    counts = {page: len(words_of(text)) for page, text in FOR_USERS.items()}
    assert sum(counts.values()) <= 12_000, counts


def test_words_are_counted_in_prose_and_tables_but_not_in_code():
    page = "# One\n[two `three`](a.md#b)\n| four | five |\n|---|---|\n```sh\nmake test\n```\n::: jaxops.sum"
    assert len(words_of(page)) == 5


def test_the_reference_has_every_public_name_and_no_other():
    public = {f"{module.__name__}.{name}" for module in (jaxops, jaxops.compat) for name in module.__all__}
    assert documented_by("\n".join(pages("docs/api/*.md").values())) == public - {"jaxops.compat"}


def test_the_reference_has_every_public_member_of_the_caches():
    """The page lists them by hand, to put them in the order of their use."""
    listed = re.findall(r"\w+", "".join(re.findall(r"members: \[(.*?)\]", PAGES["docs/api/caches.md"], re.S)))
    assert set(listed) == members_of_the_caches()


def test_the_calls_shown_have_the_real_parameters():
    """In prose, a call such as `cache.fork(source, target)` names each argument by its parameter."""
    shown = re.findall(r"`(cache|jaxops)\.(\w+)\(([\w, ]*)\)`", "\n".join(PAGES.values()))
    assert shown
    for owner, name, arguments in shown:
        function = getattr(jaxops.PagedKVCache if owner == "cache" else jaxops, name)
        real = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
        names = re.findall(r"\w+", arguments)
        assert names == real[: len(names)], name


def test_the_names_shown_exist():
    text = "\n".join(FOR_USERS.values())
    for owner, real in ("cache", members_of_the_caches()), ("jaxops", set(jaxops.__all__)):
        shown = set(re.findall(rf"`{owner}\.(\w+)", text))
        assert shown and shown <= real


def test_the_options_shown_exist(capsys):
    for command in "generate", "train-indexer", "check", "bench":
        with pytest.raises(SystemExit):
            _cli._parser().parse_args([command, "--help"])
    real = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    shown = set(
        re.findall(r"`(--[\w-]+)", "\n".join([*FOR_USERS.values(), PAGES["docs/contributing/models.md"]]))
    )
    assert shown and shown <= real
