"""Chooses how keys that are sharded by position meet the queries: by a gather, a halo or the ring."""

import dataclasses
import math
from typing import Literal, Self

import jax.numpy as jnp

from jaxops._core.args.attention_grad import Gradients
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeAttentionGradArgs
from jaxops._core.sizes import ceil_div
from jaxops._core.target import find_mesh
from jaxops._dispatch.choice import resumed
from jaxops._ops.attention.derivative import Operands, Pair, Passes
from jaxops._ops.masks import Masks
from jaxops._ops.range_attention import halo, ring
from jaxops._parallel.ring import Ring

ExchangeName = Literal["gather", "ring"]

# The bytes that a device needs for each 16-bit number, as `jaxops bench layer/memory-exchange` shows them.
_GATHERED_KEY = 6  # The keys and their float32 gradient.
_RING_KEY = 18  # The same for a visit, for what is being sent, and for what is arriving.
_RING_QUERY = 8  # A float32 sum over the visits, and a visit's cotangent and result.
_SMALL_GATHER = 1 << 29  # Below this for one sequence, the gather's speed counts for more than its memory.


@dataclasses.dataclass(frozen=True)
class Exchange:
    """What is known of a call before its shards are, which along automatic axes is only when XLA compiles."""

    is_required: bool
    keys: int
    reach: int | None
    """How far before their own shard a window's queries see, in keys. None if that depends on values."""
    ring_from: float
    """The fewest shards for which the ring is taken."""

    @classmethod
    def of(cls, name: object, operands: Operands, masks: Masks, lengths_agree: bool) -> Self | None:
        """None if the keys are gathered in any case, or if there is only one device."""
        if not (name is None or (isinstance(name, str) and name in ("gather", "ring"))):
            raise ValueError(f"exchange is {name!r}; expected 'gather', 'ring', or None to choose by size")
        mesh = find_mesh(operands)
        devices = math.prod(mesh.shape[axis] for axis in (*mesh.explicit_axes, *mesh.auto_axes))
        if name == "ring" and devices == 1 < mesh.size:
            raise ValueError(
                "exchange is 'ring' inside jax.shard_map, where a call sees only its own shard of the keys; "
                "leave the axis of positions out of its axis_names, or gather the keys yourself"
            )
        if name == "gather" or devices == 1:
            return None
        queries, keys = operands.q.shape[1], operands.k.shape[1]
        reach = _reach(masks, queries, keys, lengths_agree)
        return cls(name == "ring", keys, reach, ring_from=2 if name == "ring" else _ring_pays_from(operands))

    def is_wanted(self, shards: int) -> bool:
        return shards >= self.ring_from or self._halo(shards) is not None

    def forward(self, passes: Passes, args: RangeAttentionArgs) -> Pair:
        """The forward pass on one device's shards."""
        devices, run = Ring.current(), passes.forward.run_on_one_device
        if not devices.axes:
            return run(args)
        if (keys := self._halo_on(devices)) is not None:
            return halo.attend(devices, keys, run, args)
        return ring.attend(devices, run, args)

    def backward(self, passes: Passes, args: RangeAttentionGradArgs) -> Gradients:
        devices, run = Ring.current(), passes.backward.run_on_one_device
        if not devices.axes:
            return run(args)
        if (keys := self._halo_on(devices)) is not None:
            return halo.gradients(devices, keys, run, args)
        if not (wide := passes.in_float32):
            return ring.gradients(devices, passes.forward.run_on_one_device, run, args)
        # Under a soft cap the keys cannot be centred, so the visits must not round their results.
        with resumed(wide.forward) as forward, resumed(wide.backward) as backward:
            known, call = args.cotangents, args.forward
            args = args.replace(
                cotangents=known.replace(dout=known.dout.astype(jnp.float32)),
                forward=call.replace(q=call.q.astype(jnp.float32)),
            )
            dq, dk, dv = ring.gradients(devices, forward.run_on_one_device, backward.run_on_one_device, args)
        return dq.astype(call.q.dtype), dk, dv

    def _halo_on(self, devices: Ring) -> int | None:
        return self._halo(devices.size) if devices.follows_queries else None

    def _halo(self, shards: int) -> int | None:
        """The halo's keys, unless it would be all the others, or the ring should save what it takes."""
        shard = self.keys // shards
        if self.reach is None or self.reach >= self.keys - shard:
            return None
        return None if self.reach > shard and shards >= self.ring_from else self.reach


def _reach(masks: Masks, queries: int, keys: int, lengths_agree: bool) -> int | None:
    """It is known if query `t` stands at `t`, and the keys stand for just the queries' tokens."""
    in_order = masks.q_positions is None and (lengths_agree or masks.compression > 1)
    if masks.window is None or not in_order or queries != keys * masks.compression:
        return None
    return ceil_div(masks.window - 1, masks.compression)


def _ring_pays_from(operands: Operands) -> float:
    """The fewest shards with which the ring takes less memory than the gather, if that takes much."""
    keys = sum(math.prod(x.shape[1:]) for x in (operands.k, operands.v) if x is not None)
    gathered = _GATHERED_KEY * keys
    if gathered < _SMALL_GATHER:
        return math.inf
    return (_RING_QUERY * math.prod(operands.q.shape[1:]) + _RING_KEY * keys) / gathered
