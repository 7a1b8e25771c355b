#!/bin/sh
# Names the Debian packages that hold the libraries which these programs load.
set -eu

ldd "$@" | awk '$2 == "=>" && $1 !~ /^libreknit/ { print $3 }' | xargs realpath | sort -u |
    # dpkg knows some files under /lib, which is a link to /usr/lib.
    sed 's|^/usr|*|' | xargs dpkg-query --search | cut -d: -f1 | sort -u
