"""What the tests share. A test module imports no other test module, and nothing from `conftest`."""
