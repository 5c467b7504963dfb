#!/bin/sh
# Records a job's GPUs for `topo-exporter --owners=slurm`; see docs/owners.md.
# It always exits 0, since a prolog that fails drains the node.
export PATH=/usr/bin:/bin LC_ALL=C
dir=${TOPO_SLURM_JOB_DIR:-/run/topo-exporter/slurm}
driver=${TOPO_PATH_ROOTFS:-}/proc/driver/nvidia

# Slurm's number is a place in its own list of devices. That list is in the order of the device files, which makes the
# number a minor, unless AutoDetect=nvml sorts it by PCI address. MIG slices take places in it too.
numbering() {
    set -- "$driver"/capabilities/gpu*/mig/gi*
    if [ -n "${TOPO_SLURM_NUMBERING:-}" ]; then
        echo "$TOPO_SLURM_NUMBERING"
    elif [ -e "$1" ]; then
        echo unknown
    elif grep -qis '^[^#]*autodetect *= *nvml' "$(dirname "${SLURM_CONF:-/etc/slurm/slurm.conf}")/gres.conf"; then
        echo bus
    else
        echo minor
    fi
}

device() {
    case $1:$(numbering) in
    GPU-* | MIG-*) echo "$1" ;;
    *[!0-9]*:*) echo unknown ;;
    *:minor) echo "nvidia$1" ;;
    *:bus) printf '%s\n' "$driver"/gpus/* | sed -n "$(($1 + 1))s|.*/||p" | grep : || echo unknown ;;
    *) echo unknown ;;
    esac
}

record() (
    case ${CUDA_VISIBLE_DEVICES:-} in
    *GPU-* | *MIG-*) names=$CUDA_VISIBLE_DEVICES ;;
    *) names=${SLURM_JOB_GPUS:-} ;;
    esac
    [ -n "$names" ] || exit 0
    gpus=$(echo "$names" | tr , '\n' | while read -r name; do device "$name"; done | paste -sd, -)
    umask 022
    # The exporter passes over the draft, so it never reads half a file.
    draft=$dir/.${SLURM_JOB_ID:?}
    mkdir -p "$dir" &&
        printf 'boot_id=%s\nuser=%s\ngpus=%s\n' "$(cat /proc/sys/kernel/random/boot_id)" "${SLURM_JOB_USER:-}" "$gpus" >"$draft" &&
        mv "$draft" "$dir/$SLURM_JOB_ID"
)

record || echo "topo-exporter: cannot record job ${SLURM_JOB_ID:-} in $dir" >&2
exit 0
