#!/bin/sh
# Ends the record that prolog.sh made. It always exits 0, since an epilog that fails drains the node.
[ -z "${SLURM_JOB_ID:-}" ] || /bin/rm -f "${TOPO_SLURM_JOB_DIR:-/run/topo-exporter/slurm}/$SLURM_JOB_ID"
exit 0
