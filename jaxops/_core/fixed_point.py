"""Scatter-add with the same bits on every run, for devices whose atomics land in no fixed order.

Integer addition is associative. So each destination row gets a unit, a power of two so large that the sum of
its terms' magnitudes is at most 2^30 units, and the terms are rounded to integers and added in int32. A
second limb can carry what that rounding dropped. A row with a term that is not finite becomes NaN.
"""

import jax.numpy as jnp
from jax import Array, lax

MOST_TERMS = 1 << 29


def spare_bits(terms: int) -> int:
    """How many bits each of `terms` numbers may have if their sum is to fit in int32."""
    return 31 - max(terms, 128).bit_length()


def units(index: Array, magnitude: Array, rows: int, terms: int) -> Array:
    """Each row's unit, `[rows]`, from terms whose elements are at most `magnitude`.

    `index`, like `magnitude`, is each term's row, or `rows` for none. No row has more than `terms` terms.
    """
    # The bits of a float that is not negative order as the float does, with NaN last.
    bits = lax.bitcast_convert_type(magnitude, jnp.int32) & 0x7FFFFFFF
    exponent = jnp.zeros(rows, jnp.int32).at[index].max(bits >> 23, mode="drop")
    # Magnitudes are added as integers too: in units of 2^-spare of the row's largest, rounded up.
    spare = spare_bits(terms)
    shift = jnp.minimum(exponent.at[index].get(mode="clip") - (bits >> 23) + (24 - spare), 31)
    share = (((bits & 0x7FFFFF) | 0x800000) >> shift) + 1
    total = jnp.zeros(rows, jnp.int32).at[index].add(share, mode="drop")
    power = jnp.clip(exponent + (1 - spare) + (32 - lax.clz(total)) - 30, 1, 253)
    return jnp.where(exponent == 255, jnp.nan, lax.bitcast_convert_type(power << 23, jnp.float32))


def encode(in_units: Array, limbs: int, terms: int) -> list[Array]:
    """Terms, already divided by their rows' units, as integers."""
    whole = lax.round(in_units, lax.RoundingMethod.TO_NEAREST_EVEN)
    if limbs == 1:
        return [whole.astype(jnp.int32)]
    return [whole.astype(jnp.int32), *encode((in_units - whole) * 2.0 ** spare_bits(terms), 1, terms)]


def decode(sums: list[Array], unit: Array, terms: int) -> Array:
    """The float32 value of each limb's sums, `[..., D]`, whose rows have `unit`, `[...]`."""
    total = sums[0].astype(jnp.float32)
    if len(sums) == 2:
        total += sums[1].astype(jnp.float32) * 2.0 ** -spare_bits(terms)
    return total * unit[..., None]


def scatter_add(index: Array, values: Array, rows: int) -> Array:
    """`zeros((rows, D)).at[index].add(values, mode="drop")`, for `[n]` and float32 `[n, D]`."""
    unit = units(index, jnp.abs(values).max(1), rows, len(index))
    terms = len(index)
    limbs = encode(values / unit.at[index].get(mode="clip")[:, None], 2, terms)
    zeros = jnp.zeros((rows, values.shape[1]), jnp.int32)
    return decode([zeros.at[index].add(limb, mode="drop") for limb in limbs], unit, terms)
