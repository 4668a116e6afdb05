"""The tests share code only through `tests/support`, so each test module can be read and changed alone."""

import ast
import pathlib

TESTS = pathlib.Path(__file__).parent


def imports_from_tests(path):
    """The dotted name of everything that a file imports from `tests`, as a list without that first part."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *parts = (prefix + alias.name).split(".")
                if package == "tests" and parts:
                    yield parts


def test_nothing_imports_a_test_module_or_conftest():
    for path in TESTS.rglob("*.py"):
        for parts in imports_from_tests(path):
            assert not any(part == "conftest" or part.startswith("test_") for part in parts), path


def test_a_test_module_imports_only_from_support_and_its_own_folder():
    for path in TESTS.rglob("test_*.py"):
        for folder, *_ in imports_from_tests(path):
            assert folder in ("support", path.relative_to(TESTS).parts[0]), path
