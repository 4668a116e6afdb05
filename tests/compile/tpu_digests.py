"""Digests of the TPU kernels, which need no TPU compiler. They ignore names and source locations.

    python -m tests.compile.tpu_digests [FILTER...]    records them again

A case's digest covers its Mosaic modules, with their operations in order, and no XLA code.
"""

import base64
import hashlib
import json
import pathlib
import sys

from jax.experimental.mosaic.dialects import tpu as tpu_dialect
from jax.extend.mlir import ir
from jax.interpreters import mlir

from tests.compile.cases import GROUPS, cases_of, lower_for

RECORD = pathlib.Path(__file__).with_name("tpu_digests.json")
CASES = {f"v5e/{group}/{name}": case for group in GROUPS for name, case in cases_of(group, "tpu").items()}
# Only the sparse kernels are sized by the generation, whose vector memory decides what stays resident.
CASES |= {
    f"7x/sparse/{name}": CASES[f"v5e/sparse/{name}"] for name in ("training-latent-32K", "loss-latent-32K")
}

NAMES = {"sym_name", "kernel_name", "callee", "message", "mhlo.frontend_attributes"}


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def signature(op):
    attributes = sorted((name, str(op.attributes[name])) for name in op.attributes if name not in NAMES)
    return op.name, attributes, [str(result.type) for result in op.results]


def in_order(op, numbers):
    """An operation and all inside it. `numbers` counts values as they are defined."""
    operands, regions = [numbers[value] for value in op.operands], []
    for block in (block for region in op.regions for block in region):
        numbers.update({value: (len(numbers), i) for i, value in enumerate(block.arguments)})
        types = [str(value.type) for value in block.arguments]
        regions.append((types, [in_order(inner.operation, numbers) for inner in block]))
    numbers.update({value: (len(numbers), i) for i, value in enumerate(op.results)})
    return digest(signature(op), operands, regions)


def of_kernel(backend_config):
    """A custom call's Mosaic module, and its compiler options."""
    config = json.loads(backend_config)
    with mlir.make_ir_context() as context:
        tpu_dialect.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(config["custom_call_config"].pop("body")))
        config["custom_call_config"].pop("debug_locations", None)
        return digest(in_order(module.operation, {}), config)


def of_lowered(lowered):
    configs = set()

    def note(op):
        if (
            op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value == "tpu_custom_call"
        ):
            configs.add(op.attributes["backend_config"].value)
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(note)
    assert configs, "the program has no kernel"
    return digest(sorted(set(map(of_kernel, configs))))


def of_case(name):
    return of_lowered(lower_for(name.partition("/")[0], CASES[name]))


def main(filters):
    recorded = json.loads(RECORD.read_text()) if filters else {}
    recorded |= {name: of_case(name) for name in CASES if not filters or any(x in name for x in filters)}
    lines = (f" {json.dumps(name)}: {json.dumps(found)}" for name, found in sorted(recorded.items()))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
