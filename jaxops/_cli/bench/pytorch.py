"""PyTorch as a peer. It is optional, so it is imported only when one of its contenders is built."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._cli.bench.case import Contender


def library() -> ModuleType:
    return importlib.import_module("torch")


def device() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def tensor(x: Array) -> Any:
    torch = library()
    return torch.from_numpy(np.array(x, np.float32)).to(device(), getattr(torch, x.dtype.name)).contiguous()


def contender(run: Callable[[], object], as_result: Callable[[Any], ArrayLike] = np.asarray) -> Contender:
    """`as_result` gets the tensors of `run` as float32 NumPy arrays."""
    torch, is_queued = library(), device() == "cuda"
    return Contender(
        run,
        wait=lambda _: torch.cuda.synchronize() if is_queued else None,
        as_result=lambda out: as_result(jax.tree.map(lambda x: x.detach().float().cpu().numpy(), out)),
    )
