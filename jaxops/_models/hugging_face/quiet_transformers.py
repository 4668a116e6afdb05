"""Imports transformers without its log, which begins with the advice to install PyTorch.

The commands use only its tokenizers and configs, and report what goes wrong themselves. A user who sets
`TRANSFORMERS_VERBOSITY` still gets the log.
"""

import os

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")

import transformers

__all__ = ["transformers"]
