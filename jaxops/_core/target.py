"""The device that a call is traced for, and what a kernel says about a call."""

import dataclasses
import math
import re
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
    batch_invariant: bool = False
    """Whether the order of a query's sums must not follow from anything else in the call."""
    capability: tuple[int, int] | None = None
    """An NVIDIA GPU's compute capability. This and the next are None if the device does not tell."""
    shared_bytes: int | None = None
    """The most shared memory that one block of a GPU may have."""

    @property
    def is_hopper(self) -> bool:
        """Whether this is a GPU that is present, and that has two forms of the kernels that multiply."""
        return self.capability == (9, 0)


class Support(NamedTuple):
    """A kernel's verdict on a call. With neither field set, the automatic choice takes the kernel."""

    refusal: str | None = None
    """Why the kernel cannot run the call."""
    drawback: str | None = None
    """Why it runs the call only when it is named."""

    @property
    def objection(self) -> str | None:
        """Why the automatic choice is `xla`."""
        return self.refusal or self.drawback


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
            target = _describe(device, device.num_cores, automatic_devices(find_mesh(arrays)))
            return _with_card(target, default_device()) if target.platform == "gpu" else target
    placed = (x.devices() for x in arrays if not isinstance(x, jax.core.Tracer) and x.committed)
    device, *others = next(placed, None) or [default_device()]
    return _with_card(_describe(device, getattr(device, "core_count", None), 1 + len(others)), device)


def default_device() -> Any:
    device = backend.get_default_device()
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


def _describe(device: Any, cores: int | None, devices: int) -> Target:
    platform = "gpu" if device.platform in ("cuda", "rocm") else device.platform
    return Target(platform, device.device_kind, cores, devices)


def _with_card(target: Target, device: Any) -> Target:
    """Adds what `device` tells of itself, if it is an NVIDIA GPU of the target's kind."""
    capability = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    if not capability or device.device_kind != target.kind:
        return target
    shared_bytes = getattr(device, "shared_memory_per_block_optin", None)
    return dataclasses.replace(
        target, capability=(int(capability[1]), int(capability[2])), shared_bytes=shared_bytes
    )
