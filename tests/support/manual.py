"""The pages of the README and the manual, their examples and their links."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
MANUAL = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))
PAGES = {
    name: (ROOT / name).read_text("utf-8")
    for name in ["README.md", "CHANGELOG.md", "notebooks/README.md", *MANUAL]
}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)


def python_of(text):
    """A page's Python blocks as one script, in which each line has the number that it has in the page."""
    script = ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def anchors_of(text):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(text, folder):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", FENCED.sub("", text))):
        file, _, anchor = link.partition("#")
        target = folder / file
        if not target.exists() or (
            anchor and anchor not in anchors_of(target.read_text("utf-8") if file else text)
        ):
            yield link
