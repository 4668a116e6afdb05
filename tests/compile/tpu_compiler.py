"""Runs the real TPU compiler with no TPU. Start it only through tpu-offline.sh."""

import functools
import itertools
import os
import re
import socket

from jax.experimental import topologies

TPUS = {"v5e": "v5e:2x2", "v6e": "v6e:2x2", "7x": "tpu7x:2x2x1"}


def require_isolation():
    interfaces = [name for _, name in socket.if_nameindex()]
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or interfaces != ["lo"]:
        raise RuntimeError("libtpu may be loaded only through tests/compile/tpu-offline.sh")


@functools.cache
def devices(tpu):
    require_isolation()
    return topologies.get_topology_desc(TPUS[tpu], "tpu").devices


def device(tpu):
    return devices(tpu)[0]


def loop_depths(dump):
    """Of each bundle in a `final_bundles.txt`. Its line has a `>` for each loop around it, unless empty."""
    marks = re.findall(r"^\s*(?:0x[0-9a-f]+|\d+)\s+\w*:([> ]*)\{", dump, re.M)
    return list(itertools.accumulate((x.count(">") for x in marks), lambda before, depth: depth or before))


def inner_loop_bundles(dump):
    """Of the loop over keys, rare branches included: the longest stretch inside a loop of the grid's."""
    depths = loop_depths(dump)
    return max(len(list(run)) for inner, run in itertools.groupby(depths, lambda depth: depth >= 2) if inner)
