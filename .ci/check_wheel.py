"""Checks an installed jaxops. Run it from outside the checkout, in an environment without the extras."""

import importlib.metadata
import subprocess
import sys

import numpy as np

import jaxops

assert "site-packages" in jaxops.__file__, jaxops.__file__
files = [path.as_posix() for path in importlib.metadata.files("jaxops") or ()]
strays = [path for path in files if not path.startswith(("jaxops/", "jaxops-", "../"))]
assert not strays, strays
for needed in ("py.typed", "pallas_kernels/gpu/paged_attention.py", "pallas_kernels/tpu/paged_attention.py"):
    assert f"jaxops/{needed}" in files, needed

values = np.float32([1, 3, np.nan, np.inf]).reshape(1, 1, 4, 1)
for implementation in ("reference", None):
    q = np.zeros((1, 1, 1, 1), np.float32)
    assert jaxops.paged_attention(q, values, values, [[0]], [2], implementation=implementation).item() == 2

done = subprocess.run([sys.executable, "-m", "jaxops", "generate", "Hello"], capture_output=True, text=True)
assert done.returncode == 1 and "extra 'models'" in done.stderr and done.stderr.count("\n") == 1, done
print("The wheel works.")
