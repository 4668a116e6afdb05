"""One mesh over two processes of `jax.distributed`. They talk over the loopback address only."""

import functools
import socket
import subprocess
import sys
from unittest import mock

from tests.support.marks import in_the_rest

LOOPBACK = "127.0.0.1"


@in_the_rest
def test_two_processes_share_a_cache_and_a_gradient(subprocess_env):
    with socket.create_server((LOOPBACK, 0)) as free:
        address = f"{LOOPBACK}:{free.getsockname()[1]}"
    env = {name: value for name, value in subprocess_env.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "tests.transforms.test_two_processes", address]
    processes = [subprocess.Popen([*command, str(i)], env=env | {"JAX_PLATFORMS": "cpu"}) for i in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def join(address, process):
    import jax
    from jax._src.lib import _jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, process, initialization_timeout=120, **options)
    # Left alone, the collectives listen on the address of the host's name.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", on_loopback):
        assert len(jax.devices()) == 4


def work():
    import jax
    import numpy as np

    from tests.support import served_caches as trees
    from tests.support.meshes import BY_QUERY, make_mesh, specs
    from tests.support.operator_table import ALL, assert_close, expected_gradient

    mesh = make_mesh()

    def place(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), np.asarray(x).__getitem__)

    def check(fn, arguments, specs, want):
        arguments = jax.tree.map(place, arguments, specs)
        with jax.set_mesh(mesh):
            got = jax.jit(fn)(*arguments)
        for x, whole in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            for shard in x.addressable_shards:
                assert_close(shard.data, whole[shard.index])

    # The axis "x" is the one that crosses the processes.
    op = ALL["lightning_indexer"]
    crossed = {axis: {"x": "y", "y": "x"}[name] for axis, name in BY_QUERY.items()}
    check(op.gradient, (op.arguments(),), (specs(op, crossed),), expected_gradient("lightning_indexer"))
    cache, by_head = trees.CREATE["paged"](), (jax.P(None, None, "x"), jax.P(None, None, None, "x"), jax.P())
    check(
        trees.serve,
        (cache, *trees.inputs(0)),
        (cache.partition_specs(heads="x"), *by_head),
        trees.served("paged"),
    )


if __name__ == "__main__":
    join(sys.argv[1], int(sys.argv[2]))
    work()
