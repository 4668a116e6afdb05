"""Makes XLA give a kernel the pointers that Mosaic assumes: aligned, and each result's a buffer of its own.

XLA fuses a neighbouring slice or update into a kernel's call, and passes a pointer into the larger array. It
checks that the slice's size is a multiple of 256 bytes, but not its offset. It also drops an in-place
kernel's aliasing, if the slice is of that operand or an update is of a result. A barrier between the two
keeps them apart, and costs a copy only of what was a slice.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
from jax import lax

from jaxops.pallas_kernels.common.types import Ref


def kept_apart(arrays: Any) -> Any:
    """Each array gets a barrier of its own, since XLA can look through a barrier on a tuple."""
    return jax.tree.map(lambda x: x if _is_ref(x) else lax.optimization_barrier(x), arrays)


def _is_ref(x: object) -> bool:
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


def with_aligned_pointers(
    kernel_of: Callable[[Callable[..., None]], Callable[..., Any]],
    body: Callable[..., None],
    pools: Sequence[Ref],
    threads: ModuleType,
) -> Callable[..., Any]:
    """Returns `kernel_of(body)`, with its operands and results kept apart from their neighbours.

    Those that are in `pools` are too large to copy, and are read where they lie. A cut of whole pages leaves
    them aligned, and `jaxops._core.alignment` copies any other cut that it can see. One that was made beyond
    an enclosing `jit` or loop stops the kernel, which would otherwise read the wrong keys.
    """

    def run(*operands: object) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        unmoved = [i for i, x in enumerate(leaves) if any(x is pool for pool in pools)]
        assert len(unmoved) == len(pools), "each pool must be an operand, once"

        def checked_body(*refs: object) -> None:
            given = jax.tree.leaves(refs[: len(operands)])
            for i in unmoved:
                threads.stop_unless_aligned(given[i])
            body(*refs)

        leaves = [x if i in unmoved else kept_apart(x) for i, x in enumerate(leaves)]
        return kept_apart(kernel_of(checked_body)(*jax.tree.unflatten(tree, leaves)))

    return run
