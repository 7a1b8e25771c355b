#!/bin/sh
# Installs whichever Debian packages of the named groups are missing. If none is, it does nothing
# and uses no network.
set -eu

usage() {
    echo "usage: $0 build|test|bench|demo|fuzz|containers|lint..." >&2
    exit 2
}

build="gcc libc6-dev make pkg-config protobuf-c-compiler libprotobuf-c-dev libzmq3-dev libyaml-dev
       libjansson-dev libxxhash-dev libsodium-dev libssl-dev libopenblas-dev zlib1g-dev
       libmicrohttpd-dev"

[ $# -gt 0 ] || usage
needed=$build
for group; do
    case $group in
    build) ;;
    test) needed="$needed libcriterion-dev python3 python3-venv iproute2 nftables
                  dataset-fashion-mnist" ;;
    bench) needed="$needed openmpi-bin libopenmpi-dev python3" ;;
    demo) needed="$needed dataset-fashion-mnist" ;;
    fuzz) needed="$needed clang libclang-rt-14-dev" ;;
    containers) needed="$needed podman buildah runc debootstrap" ;;
    lint) needed="$needed clang-format clang-tidy shellcheck python3 python3-venv" ;;
    *) usage ;;
    esac
done
# shellcheck disable=SC2086 # the lists are split into words on purpose
needed=$(printf '%s\n' $needed | sort -u | xargs)

if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
    echo "This is not Debian, so nothing is installed. reknit needs your system's equivalents of:" >&2
    echo "  $needed" >&2
    exit 0
fi

missing=
for package in $needed; do
    dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null |
        grep -qx installed || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

as_root=
if [ "$(id -u)" -ne 0 ]; then
    as_root=sudo
    if ! command -v sudo >/dev/null; then
        echo "Packages are missing, and there is no sudo. As root, run: apt-get install$missing" >&2
        exit 1
    fi
fi

echo "Installing with ${as_root:+sudo }apt-get:$missing"
# One source that cannot be reached need not be one that these packages come from.
$as_root apt-get update -qq || true
# shellcheck disable=SC2086
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing
