"""What the tests share. A test module imports no other test module, and nothing from `conftest`."""

import pytest

pytest.register_assert_rewrite(__name__)
