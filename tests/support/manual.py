"""The pages of the README and the manual, and their links."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
MANUAL = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))
PAGES = {name: (ROOT / name).read_text("utf-8") for name in ["README.md", "notebooks/README.md", *MANUAL]}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)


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
