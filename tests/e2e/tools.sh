#!/usr/bin/env bash
# Fetches the named test tools into .tools/, and changes nothing else on the machine.
#
# A tool is one file, tools/NAME.sh, sourced with $dir set to the empty folder .tools/NAME.
# It is fetched again when that file changes.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
tools=$(cd "$here/../.." && pwd)/.tools

fail() {
    echo "tools.sh: $*" >&2
    exit 2
}

# Package lists of our own need no root, and are never as stale as the machine's may be.
own_apt() {
    apt-get -qq -o Dir::State::lists="$scratch/lists" -o Dir::Cache="$scratch/cache" \
        -o APT::Sandbox::User="$(id -un)" "$@"
}

# unpack_debs PACKAGE...: unpacks them into $dir, with the dependencies that this machine lacks.
unpack_debs() {
    command -v apt-get >/dev/null || fail "$name comes from Debian's packages, and apt-get is missing"
    if [[ ! -d $scratch/lists ]]; then
        mkdir -p "$scratch/lists/partial" "$scratch/cache"
        own_apt update
    fi
    local debs missing deb
    debs=$(mktemp -d -p "$scratch")
    missing=$(own_apt install --simulate --no-install-recommends "$@" | awk '$1 == "Inst" { print $2 }')
    # shellcheck disable=SC2046 # One word per package.
    (cd "$debs" && own_apt download $(printf '%s\n' "$@" "$missing" | sort -u))
    for deb in "$debs"/*.deb; do
        dpkg -x "$deb" "$dir"
    done
}

# conda_env SPEC...: makes $dir an environment with these conda-forge packages; programs are in $dir/bin.
conda_env() {
    command -v micromamba >/dev/null || fail "$name comes from conda-forge: install micromamba and try again"
    rmdir "$dir"
    micromamba create --yes --quiet --root-prefix "$tools/.mamba" --prefix "$dir" \
        --override-channels --channel conda-forge "$@"
}

[[ $# -gt 0 ]] || fail "name some of: $(basename -s .sh "$here"/tools/*.sh | xargs)"
mkdir -p "$tools"
scratch=$(mktemp -d -p "$tools" .scratch.XXXXXX)
trap 'rm -rf "$scratch"' EXIT

for name in "$@"; do
    recipe=$here/tools/$name.sh
    dir=$tools/$name
    [[ -f $recipe ]] || fail "no tool is called $name"
    (
        flock 9
        cmp -s "$recipe" "$dir/.recipe" && exit
        echo "Fetching $name into .tools/" >&2
        rm -rf "$dir"
        mkdir "$dir"
        # shellcheck source=/dev/null
        source "$recipe"
        cp "$recipe" "$dir/.recipe"
    ) 9>"$tools/.$name.lock"
done
