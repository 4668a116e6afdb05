"""Makes a case of a call that an operator's record draws."""

import jax

from jaxops._cli.cases.draw import Draw
from jaxops._cli.cases.table import RECORDS
from tests.compile.cases import Case

CALLS = {record.operator: record.drawn for record in RECORDS if record.drawn}


def draw(operator, seed):
    """Returns the call, and its case. Where the call has gradients, the case finds them."""
    sizes = Draw(f"{operator} {seed}")
    call = CALLS[operator](sizes)

    def total(*arrays):
        return jax.tree.leaves(call(*arrays))[0].astype("float32").sum()

    fn = jax.grad(total, range(call.differentiated)) if call.differentiated else call
    return call, Case(fn, call.specs, highest=sizes.of((False, False, True)))
