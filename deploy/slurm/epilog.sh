#!/bin/sh
# Ends the record that prolog.sh made. It always exits 0, since an epilog that fails drains the node.
common=$(dirname "$(readlink -f "$0")")/common.sh
[ -r "$common" ] || { echo "topo-exporter: $common is missing" >&2; exit 0; }
# shellcheck source=deploy/slurm/common.sh
. "$common"

[ -z "${SLURM_JOB_ID:-}" ] || rm -f "$(job_folder)/$SLURM_JOB_ID"
exit 0
