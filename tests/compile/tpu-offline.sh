#!/bin/sh
# Runs a command that loads libtpu on a machine with no TPU, cut off from the network.
# Left alone, libtpu asks a cloud metadata address about the host as soon as jax loads it.
export JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 ALLOW_MULTIPLE_LIBTPU_LOAD=1
export TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0
export ENABLE_RUNTIME_UPTIME_TELEMETRY=0 TPU_LOG_DIR=disabled
export LIBTPU_INIT_ARGS="--remote_coredump_enabled=false ${LIBTPU_INIT_ARGS:-}"
export PYTHONDONTWRITEBYTECODE=1
if [ "$(id -u)" = 0 ]; then exec unshare --net "$@"; fi
exec unshare --map-root-user --net "$@"
