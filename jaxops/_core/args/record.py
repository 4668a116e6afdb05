"""The base of the argument records, whose fields say what each array's axes mean.

The `vmap` rule and the sharding of a call both follow from these labels. An array's labels are a string
with one character for each axis:

- A capital is an axis along which the call falls into independent parts: `B` sequences, `T` queries, `H`
  heads. Where one array has size 1 and another more, as with one key head, all parts share that array.
- A small letter is an axis that each part needs whole, and that is not gathered unasked. `WHOLE` lists them.
  An array with `l` or `p` is a cache. Axes past the end of the string are `d`.
- `s`, outside a cache, is the positions of keys. It is gathered, and a result that is laid out like those
  keys is reduce-scattered back. After `lp` it is the slots of each page, which may stay divided.
- `A` and `I` are heads that the implementation itself adds up across devices, so the parts are not
  independent: the attention's and the indexer's. They are gathered if they cannot be divided.
- `*` is an axis that each part needs whole, and that is cheap enough to gather.

A result that lacks one of the call's capitals is the sum of the parts' results along it, or for `A` and `I`
is the same in each part. A result may be given as `=name`: it is then laid out like that operand, and if that
is a cache, the call writes it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self, dataclass_transform

import jax

WHOLE = {
    "b": "its sequences",
    "d": "an inner axis",
    "h": "its heads",
    "l": "its layers",
    "p": "its pages",
    "s": "its positions",
    "t": "its queries",
}
GATHERED = "*"
POSITIONS = "s"
JOINT = ("A", "I")
_FIRST_ANONYMOUS = 0x100

Text = str | Callable[[Any], str]
"""A string, or a function that finds it from the record."""
ResultAxes = str | tuple[str | None, ...]
"""The labels of the only result, or of each. None stands for a result that the call does not have."""


def anonymous(count: int) -> str:
    """Labels for so many independent axes that have no other meaning."""
    return "".join(chr(_FIRST_ANONYMOUS + i) for i in range(count))


def axes(labels: Text, *, name: Text | None = None, default: Any = dataclasses.MISSING) -> Any:
    """A field that holds an array, a `Pool` or None. `name` is what errors call it, by default its own."""
    return dataclasses.field(default=default, metadata={"labels": labels, "name": name})


def nested() -> Any:
    """A field that holds another record."""
    return dataclasses.field(metadata={"nested": True})


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field that holds a hashable option, which is known when the call is traced."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(axes, nested, static))
class Record:
    """Each subclass is a frozen dataclass and a pytree."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)

    def operand_axes(self) -> dict[str, str]:
        """The name and the labels of each operand, in the order of the fields."""

        def resolve(text: Text) -> str:
            return text if isinstance(text, str) else text(self)

        found: dict[str, str] = {}
        for field in dataclasses.fields(self):
            if "nested" in field.metadata:
                found |= getattr(self, field.name).operand_axes()
            elif "labels" in field.metadata:
                found[resolve(field.metadata["name"] or field.name)] = resolve(field.metadata["labels"])
        return found

    @property
    def result_axes(self) -> ResultAxes:
        """The labels of the results, for a record that holds an operator's arguments."""
        raise NotImplementedError

    def on_one_device(self) -> Self:
        """The record of one device's shards, with whatever counts across devices numbered from this one."""
        return self


class RowsRecord(Record):
    """The arguments of an operator that takes any leading axes, and so has no batch axis of its own.

    The `B` that its labels start with is added for the call, so that `vmap` has an axis to fill. The
    implementation sees that axis only if it is longer than 1.
    """
