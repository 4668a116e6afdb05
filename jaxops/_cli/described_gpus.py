"""GPUs that are only described, for which jax's CUDA plug-in can compile with no GPU at hand."""

import jax
from jax.experimental import topologies

# device kind, compute capability, multiprocessors, shared memory per block
GPUS = {
    "a100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 166912),
    "rtx3090": ("NVIDIA GeForce RTX 3090", (8, 6), 82, 101376),
    "rtx4090": ("NVIDIA GeForce RTX 4090", (8, 9), 128, 101376),
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 232448),
    "b200": ("NVIDIA B200", (10, 0), 148, 232448),
    "rtx5090": ("NVIDIA GeForce RTX 5090", (12, 0), 170, 101376),
}


def devices(gpu: str, count: int = 1) -> list[jax.Device]:
    """Raises `NotImplementedError` without the plug-in."""
    kind, (major, minor), cores, shared = GPUS[gpu]
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    config = f"""
    platform_name: "CUDA" device_description_str: "{kind}"
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
      core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.9
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
      shared_memory_per_core: {shared + 1024}
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      device_memory_size: 80000000000 memory_bandwidth: 3000000000000 l2_cache_size: 50000000
    }}"""
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    ).devices
