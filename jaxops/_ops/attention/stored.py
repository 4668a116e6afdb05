"""The keys and the values of the two paged attentions: checks their pages and their scales."""

from typing import TypedDict

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.alignment import aligned
from jaxops._core.args.record import Record, static
from jaxops._core.pool import PageLayout, Pages, Pool, as_pool, layout_of
from jaxops._core.scaled_rows import CodeLayout, is_code
from jaxops._dispatch import checks
from jaxops._ops.attention import attention_checks


class Side(Record):
    """The keys or the values. Real ones are the stored ones times both kinds of scale."""

    pages: Pages
    head_scale: Array
    """A scalar or `[G]`."""
    token_scales: Array | None
    """Like plain `pages`, with one float32 for each block of channels."""

    @property
    def layout(self) -> PageLayout:
        layout = layout_of(self.pages)
        return layout if self.token_scales is None else CodeLayout.beside(layout, self.token_scales.shape[-1])

    def as_pools(self) -> tuple[Pool, Pool | None]:
        if self.token_scales is None:
            return as_pool(self.pages), None
        return Pool(as_pool(self.pages).data, self.layout), as_pool(self.token_scales)


class Operands(TypedDict):
    """The fields that the two attentions' argument records have for their keys and values."""

    k: Pool
    v: Pool | None
    k_scales: Pool | None
    v_scales: Pool | None
    logit_scale: Array
    v_scale: Array
    value_dim: int


class Stored(Record):
    keys: Side
    values: Side | None
    """None if they are the keys' first `value_dim` channels."""
    v_scale: Array
    """The values' scale for each head, which they have even then."""
    value_dim: int = static()

    @property
    def layouts(self) -> list[PageLayout]:
        return [side.layout for side in (self.keys, self.values) if side is not None]

    def operands(self, scale: Array) -> Operands:
        """`scale` is the softmax's."""
        k, k_scales = self.keys.as_pools()
        v, v_scales = (None, None) if self.values is None else self.values.as_pools()
        return Operands(
            k=k,
            v=v,
            k_scales=k_scales,
            v_scales=v_scales,
            logit_scale=jnp.broadcast_to(scale * self.keys.head_scale, (k.heads,)),
            v_scale=jnp.broadcast_to(self.v_scale, (k.heads,)),
            value_dim=self.value_dim,
        )


def as_stored(
    k_pages: Pages,
    v_pages: Pages | int,
    k_scale: ArrayLike | None,
    v_scale: ArrayLike | None,
    layer: ArrayLike | None,
) -> Stored:
    """`k_pages` has been through `checks.as_pages`."""
    keys = _as_side("k", k_pages, k_scale)
    value_dim = checks.as_channels("v_pages", v_pages, k_pages.shape[-1])
    if value_dim is None:
        value_pages, _ = checks.as_pages("v_pages", v_pages, layer, int8=True)
        attention_checks.check_same_tokens("v_pages", value_pages, "k_pages", k_pages)
        values = _as_side("v", value_pages, v_scale)
        return Stored(keys, values, values.head_scale, value_pages.shape[-1])
    if v_scale is None:
        return Stored(keys, None, keys.head_scale, value_dim)
    if keys.token_scales is not None or _is_for_tokens(checks.as_given("v_scale", v_scale)):
        raise ValueError(
            f"v_scale was given, but the values are the keys' first {value_dim} channels, and cannot have "
            "other scales for each token than those; pass k_scale alone"
        )
    return Stored(keys, None, checks.as_per_head("v_scale", v_scale, k_pages.shape[-3], "k_pages"), value_dim)


def _is_for_tokens(scale: Array) -> bool:
    return scale.ndim > 1


def _as_side(side: str, pages: Pages, given: ArrayLike | None) -> Side:
    name, pages_name = f"{side}_scale", f"{side}_pages"
    scale = checks.as_given(name, 1 if given is None else given)
    for_tokens = f"[{', '.join(map(str, pages.shape[:-1]))}, {pages.shape[-1]} // n]"
    if not _is_for_tokens(scale):
        if pages.dtype == jnp.int8 and not isinstance(pages, Pool):
            raise TypeError(
                f"{pages_name} is int8, which needs a {name} of {for_tokens}: "
                "one for each n channels of each token"
            )
        return Side(pages, checks.as_per_head(name, scale, pages.shape[-3], pages_name), None)
    if isinstance(pages, Pool):
        raise ValueError(
            f"{name} has shape {scale.shape}, but {pages_name} is a cache's storage; expected a scalar or "
            f"[{pages.heads}]. For a scale for each token, create the cache with scale_block"
        )
    blocks = scale.shape[-1]
    if scale.shape[:-1] != pages.shape[:-1] or not 0 < blocks <= pages.shape[-1] or pages.shape[-1] % blocks:
        raise ValueError(
            f"{name} has shape {scale.shape} but {pages_name} has {pages.shape}; expected a scalar, "
            f"[{pages.shape[-3]}] for its heads, or {for_tokens} for each n channels of each token"
        )
    if not is_code(pages.dtype):
        raise TypeError(
            f"{name} has a scale for each token, but {pages_name} is {pages.dtype}; expected fp8 or int8"
        )
    scales = checks.as_array(name, scale)
    if scales.dtype != jnp.float32:
        raise TypeError(
            f"{name} is {scales.dtype}; expected float32, since converting it would copy all its pages"
        )
    return Side(pages, checks.as_per_head(name, 1), aligned(scales))
