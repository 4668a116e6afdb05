import pytest

# So that a failed assertion in a shared helper shows its values, as one in a test does.
pytest.register_assert_rewrite("tests.support")
