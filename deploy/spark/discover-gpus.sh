#!/bin/sh
# A Spark resource discovery script: picks TOPO_SPARK_GPUS available GPUs (default 1) and claims them.
# Spark's JVM starts it directly, so the claim, made for the parent, lasts as long as that executor or worker.
# A wrapper around this script must `exec` it.
exec topo-exporter pick --format=spark --gpus="${TOPO_SPARK_GPUS:-1}" --claim-for="$PPID"
