# shellcheck shell=bash disable=SC2154
# For guests: Debian's kernel as $dir/vmlinuz, its modules, and a static $dir/bin/busybox.
unpack_debs linux-image-amd64 busybox-static
ln -sr "$dir"/boot/vmlinuz-* "$dir/vmlinuz"
