"""Runs the real TPU compiler with no TPU. Start it only through tpu-offline.sh."""

import functools
import os
import socket

from jax.experimental import topologies

TPUS = {"v5e": "v5e:2x2", "v6e": "v6e:2x2", "7x": "tpu7x:2x2x1"}


def require_isolation():
    interfaces = [name for _, name in socket.if_nameindex()]
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or interfaces != ["lo"]:
        raise RuntimeError("libtpu may be loaded only through tests/compile/tpu-offline.sh")


@functools.cache
def device(tpu):
    require_isolation()
    return topologies.get_topology_desc(TPUS[tpu], "tpu").devices[0]
