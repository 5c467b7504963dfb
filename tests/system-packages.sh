#!/bin/sh
# Installs the system packages that building and `make test` need, if any are missing.
# With the argument `e2e` or `cluster`, also those of that suite.
set -eu

debian='' fedora=''
# need DEBIAN-PACKAGES FEDORA-PACKAGES CHECK...
need() {
    apt_names=$1 dnf_names=$2
    shift 2
    "$@" >/dev/null 2>&1 || debian="$debian $apt_names" fedora="$fedora $dnf_names"
}

need 'gcc libc6-dev' 'gcc' command -v cc
need pkg-config pkgconf-pkg-config command -v pkg-config
need libhwloc-dev hwloc-devel pkg-config --exists hwloc
need libudev-dev systemd-devel pkg-config --exists libudev
need util-linux util-linux command -v prlimit
need bsdutils /usr/bin/script command -v script
need bzip2 bzip2 command -v bzip2
need hwloc-nox hwloc command -v lstopo-no-graphics
if [ $# -gt 0 ]; then
    need iproute2 iproute command -v ip
    need tmux tmux command -v tmux
    need openssl openssl command -v openssl
    need binutils binutils command -v readelf
    need python3-venv python3 python3 -c 'import ensurepip'
fi
if [ "${1:-}" = cluster ]; then
    need buildah buildah command -v buildah
    need openssh-client openssh-clients command -v ssh
    need e2fsprogs e2fsprogs command -v mke2fs
fi
[ -n "$debian" ] || exit 0

as_root=''
[ "$(id -u)" -eq 0 ] || as_root=sudo
# shellcheck disable=SC2086 # One word per package.
if command -v apt-get >/dev/null; then
    echo "Installing missing system packages:$debian"
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends $debian
elif command -v dnf >/dev/null; then
    echo "Installing missing system packages:$fedora"
    $as_root dnf install -y $fedora
else
    echo "Neither apt nor dnf is here. Install your system's equivalents of:$debian" >&2
    exit 2
fi
