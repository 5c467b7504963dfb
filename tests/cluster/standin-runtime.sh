#!/bin/sh
# runc, after doing for the stand-in what NVIDIA's runtime does for the driver: a container that asks gets the library.
set -eu
previous=
for argument; do
    [ "$previous" = --bundle ] && config=$argument/config.json
    previous=$argument
done
if [ -n "${config:-}" ] && grep -q '"NVIDIA_VISIBLE_DEVICES=all"' "$config"; then
    jq 'def bind($from; $to): {source: $from, destination: $to, type: "bind", options: ["bind", "ro"]};
        .process.env += ["STANDIN_NVML=/opt/standin"]
        | .mounts += [
            bind("/opt/standin"; "/opt/standin"),
            bind("/opt/standin/libnvidia-ml.so.1"; "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1")
        ]' "$config" >"$config.new"
    mv "$config.new" "$config"
fi
exec runc "$@"
