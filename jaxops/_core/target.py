"""The device that a call is traced for, and what a kernel says about a call."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax.extend import backend


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    """`"cpu"`, `"gpu"`, `"tpu"` or a plug-in's own name."""
    kind: str
    cores: int | None = None
    devices: int = 1
    """How many XLA would partition the call over. Explicit and manual mesh axes do not count."""
    interpret: bool = False
    settings: tuple[tuple[str, int], ...] = ()
    """The block settings that the call was given, by name."""


class Support(NamedTuple):
    """A kernel's verdict on a call. With neither field set, the automatic choice takes the kernel."""

    refusal: str | None = None
    """Why the kernel cannot run the call."""
    drawback: str | None = None
    """Why it runs the call only when it is named."""


def find_mesh(operands: Any) -> jax.sharding.AbstractMesh:
    """The ambient mesh, else the operands', else an empty one."""
    arrays = (x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array))
    ambient = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(x).sharding.mesh for x in arrays if ambient.empty)
    return next((mesh for mesh in meshes if not mesh.empty), ambient)


def automatic_devices(mesh: jax.sharding.AbstractMesh) -> int:
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def find_target(*operands: Any) -> Target:
    """The operands' device, else the ambient mesh's, else the default device."""
    arrays = [x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array)]
    for mesh in (*(jax.typeof(x).sharding.mesh for x in arrays), jax.sharding.get_abstract_mesh()):
        if (device := mesh.abstract_device) is not None:
            return _describe(device, device.num_cores, automatic_devices(find_mesh(arrays)))
    placed = (x.devices() for x in arrays if not isinstance(x, jax.core.Tracer) and x.committed)
    device, *others = next(placed, None) or [backend.get_default_device()]
    if isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return _describe(device, getattr(device, "core_count", None), 1 + len(others))


def _describe(device: Any, cores: int | None, devices: int) -> Target:
    platform = "gpu" if device.platform in ("cuda", "rocm") else device.platform
    return Target(platform, device.device_kind, cores, devices)
