"""Rewrites a tokenizer.json of format 2.0, which tokenizers 1 saves, in format 1.0.

transformers requires an older tokenizers, which reads only 1.0. The formats describe the same steps, but 2.0
moves the handling of spaces and of bytes out of the pre-tokenizer, and writes patterns and templates anew.
"""

from typing import Any

Json = dict[str, Any]

_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
# In either format, tokenizers 1 lets a step omit these options. Older versions demand them.
_DEFAULTS: dict[str, Json] = {
    "Split": {"behavior": "Isolated", "invert": False},
    "ByteLevel": {"add_prefix_space": False, "trim_offsets": True},
    "Digits": {"individual_digits": False},
}


def as_format_1(definition: Json) -> Json:
    if definition.get("version") != "2.0":
        spelled_out = {name: _spelled_out(definition.get(name)) for name in _STEPS}
        return {"version": "1.0", "added_tokens": []} | definition | spelled_out
    model = dict(definition["model"])
    steps = _space_steps(definition.get("piece_normalizer"))
    if definition.get("pre_tokenizer"):
        steps.append(_spelled_out(definition["pre_tokenizer"]))
    if model.pop("byte_level", False):
        steps.append(
            {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
        )
    return {
        "version": "1.0",
        "added_tokens": [
            {name: value for name, value in token.items() if name != "control"}
            for token in definition.get("added_tokens", [])
        ],
        "normalizer": _spelled_out(definition.get("normalizer")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps else None,
        "post_processor": _template(definition.get("post_processor")),
        "decoder": _spelled_out(definition.get("decoder")),
        "model": model,
    }


def _space_steps(piece_normalizer: Json | None) -> list[Json]:
    """The pre-tokenizers that do what 2.0's `piece_normalizer` does."""
    match piece_normalizer:
        case None:
            return []
        case {"type": "PrefixSpace"}:
            return [{"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}]
        case {"type": "Metaspace", "replacement": replacement, "prepend": prepend}:
            step = {
                "type": "Metaspace",
                "replacement": replacement,
                "prepend_scheme": prepend,
                "split": False,
            }
            any_space = piece_normalizer.get("whitespace_match") == "any_unicode"
            return [{"type": "WhitespaceSplit"}, step] if any_space else [step]
    raise ValueError(f"format 1.0 has nothing like the piece_normalizer {piece_normalizer}")


def _spelled_out(node: Any) -> Any:
    """A step with all of its options, and with each regular expression as a plain string."""
    match node:
        case {"Regex": {"pattern": pattern}}:
            return {"Regex": pattern}
        case dict():
            defaults = _DEFAULTS.get(str(node.get("type")), {})
            return defaults | {name: _spelled_out(value) for name, value in node.items()}
        case list():
            return [_spelled_out(item) for item in node]
    return node


def _template(post_processor: Json | None) -> Json | None:
    """2.0 has templates only, and writes a special token's ids where 1.0 refers to it by a name."""
    if post_processor is None:
        return None
    special_tokens: Json = {}

    def convert(piece: Json) -> Json:
        type_id = piece.get("type_id", 0)
        if "seq" in piece:
            return {"Sequence": {"id": piece["seq"], "type_id": type_id}}
        name = str(piece["ids"])
        special_tokens[name] = {"id": name, "ids": piece["ids"], "tokens": list(map(str, piece["ids"]))}
        return {"SpecialToken": {"id": name, "type_id": type_id}}

    templates = {name: list(map(convert, post_processor[name])) for name in ("single", "pair")}
    return {"type": "TemplateProcessing", **templates, "special_tokens": special_tokens}
