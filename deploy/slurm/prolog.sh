#!/bin/sh
# Records a job's GPUs for `topo-exporter --owners=slurm`; see docs/slurm.md.
# It always exits 0, since a prolog that fails drains the node.
common=$(dirname "$(readlink -f "$0")")/common.sh
[ -r "$common" ] || { echo "topo-exporter: $common is missing" >&2; exit 0; }
# shellcheck source=deploy/slurm/common.sh
. "$common"
folder=$(job_folder)
driver=$(setting TOPO_PATH_ROOTFS '')/proc/driver/nvidia

# Slurm's number for a GPU is a place in its own list of devices. Each of the next four functions prints that list, with a
# line for each device.

# Only slurmd knows the order for certain, which depends on both of its files and on what it has detected.
devices_of_slurmd() {
    timeout 10 slurmd -G ${SLURMD_NODENAME:+-N "$SLURMD_NODENAME"} 2>&1 |
        sed -En 's/.*Gres Name=gpu .*Count=([0-9]+) .*File=(\S+).*/\1 \2/p' |
        while read -r count files; do
            # A MIG slice is one device with several files.
            names=$(scontrol show hostnames "$files")
            if [ "$(echo "$names" | grep -c .)" -eq "$count" ]; then
                echo "$names" | sed -E 's|.*/(nvidia[0-9]+)$|\1|; t; s/.*/unknown/'
            else
                yes unknown | head -n "$count"
            fi
        done
}

devices_by_minor() {
    seq -f nvidia%g 0 255
}

devices_by_bus() {
    printf '%s\n' "$driver"/gpus/* | sed 's|.*/||' | grep :
}

# Without an answer from slurmd, the order is plain only on a node that has no slices and gives Slurm every card.
devices_of_plain_node() {
    set -- "$driver"/capabilities/gpu*/mig/gi*
    [ ! -e "$1" ] || return 0
    lines=$(sed 's/#.*//' "$(dirname "${SLURM_CONF:-/etc/slurm/slurm.conf}")/gres.conf" 2>/dev/null)
    files=$(echo "$lines" | grep -Eio '(file|files)\s*=\s*\S+|^\s*include\s' | sed 's/^[^=]*=\s*//')
    if echo "$lines" | grep -Eiq 'autodetect\s*=\s*nvml'; then
        [ -n "$files" ] || devices_by_bus
    elif echo "$files" | paste -s | grep -Eqx '(/dev/nvidia(0|\[0-[0-9]+\]))?'; then
        devices_by_minor
    fi
}

devices() {
    case ${TOPO_SLURM_NUMBERING:-} in
    minor) devices_by_minor ;;
    bus) devices_by_bus ;;
    '') devices_of_slurmd | grep . || devices_of_plain_node ;;
    esac
}

# Prints the job's GPUs as the exporter names them, one on each line.
job_gpus() {
    case ${CUDA_VISIBLE_DEVICES:-} in
    *GPU-* | *MIG-*) names=$CUDA_VISIBLE_DEVICES ;;
    *) names=${SLURM_JOB_GPUS:-} ;;
    esac
    list=''
    for name in $(echo "$names" | tr , ' '); do
        case $name in
        GPU-* | MIG-*) echo "$name" ;;
        *[!0-9]*) echo unknown ;;
        *)
            list=${list:-$(devices)}
            echo "$list" | sed -n "$((name + 1))p" | grep . || echo unknown
            ;;
        esac
    done
}

record() (
    gpus=$(job_gpus | paste -sd, -)
    [ -n "$gpus" ] || exit 0
    umask 022
    # The exporter passes over the draft, so it never reads half a file.
    draft=$folder/.${SLURM_JOB_ID:?}
    mkdir -p "$folder" &&
        printf 'boot_id=%s\nuser=%s\ngpus=%s\n' "$(cat /proc/sys/kernel/random/boot_id)" "${SLURM_JOB_USER:-}" "$gpus" >"$draft" &&
        mv "$draft" "$folder/$SLURM_JOB_ID"
)

record || echo "topo-exporter: cannot record the GPUs of job ${SLURM_JOB_ID:-} in $folder" >&2
exit 0
