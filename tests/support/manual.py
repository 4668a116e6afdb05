"""The pages of the README and the manual, their examples and their links."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)


def pages(*patterns):
    paths = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    return {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}


FOR_USERS = pages("README.md", "docs/*.md", "docs/api/*.md", "notebooks/README.md")
PAGES = pages("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**/*.md", "notebooks/README.md")


def python_of(text):
    """A page's Python blocks as one script, in which each line has the number that it has in the page."""
    script = ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def words_of(text):
    """The words that a reader sees, in tables and headings too, but not in code blocks."""
    prose = re.sub(r"\]\([^)\s]+\)|^::: .*(\n    .*)*", "", FENCED.sub("", text), flags=re.M)
    return [word for word in prose.split() if re.search(r"\w", word)]


def documented_by(text):
    """The names whose docstrings a page of the API reference shows."""
    return set(re.findall(r"^::: (\S+)", text, re.M))


def anchors_of(text):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.M)
    slugs = {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return slugs | documented_by(text)


def broken_links(text, folder):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", FENCED.sub("", text))):
        file, _, anchor = link.partition("#")
        target = folder / file
        if not target.exists() or (
            anchor and anchor not in anchors_of(target.read_text("utf-8") if file else text)
        ):
            yield link
