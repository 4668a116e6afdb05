import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {name: "\n".join(re.findall(r"```python\n(.*?)```", text, re.S)) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", [name for name, code in EXAMPLES.items() if code])
def test_the_examples_run(page):
    exec(compile(EXAMPLES[page], page, "exec"), {})
