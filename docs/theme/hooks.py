"""MkDocs hooks that let one set of pages be read both in a checkout and on the site.

In a checkout some pages lie outside `docs/`, and a link is the path from one file to another. On the site,
those pages join the contents of `docs/` at the top.
"""

import pathlib
import posixpath
import re

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = pathlib.Path(__file__).parents[2]
OUTSIDE = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "notebooks/README.md")
NOTEBOOK_FILES = ("notebooks/*.ipynb", "notebooks/*.py")
# Code is matched first, so that an expression such as `f[i](x)` is not taken for a link.
CODE_OR_LINK = re.compile(
    r"```.*?```|`[^`]*`|\[(?P<text>[^\]]+)\]\((?P<path>[\w./-]+)(?P<anchor>#\S*?)?\)", re.S
)


@event_priority(100)  # Before the plug-in that turns notebooks into pages.
def on_files(files: Files, config: MkDocsConfig) -> Files:
    for pattern in (*OUTSIDE, *NOTEBOOK_FILES):
        for path in sorted(ROOT.glob(pattern)):
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    on_site = posixpath.dirname(page.file.src_uri)
    in_checkout = posixpath.join("docs", on_site) if (ROOT / "docs" / page.file.src_uri).exists() else on_site

    def mend(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        path = posixpath.normpath(posixpath.join(in_checkout, match["path"]))
        target = path.removeprefix("docs/")
        if files.get_file_from_path(target) is None and (ROOT / path).exists():
            return match["text"]  # A source file, which the site does not hold.
        return f"[{match['text']}]({posixpath.relpath(target, on_site or '.')}{match['anchor'] or ''})"

    return CODE_OR_LINK.sub(mend, markdown)
