#!/bin/sh
# Stands in for ssh, so that Open MPI takes each loopback address for a machine: it then uses shared
# memory within one and TCP between two. Each needs a folder, since their files have the same names.
set -eu
shift
TMPDIR=$(mktemp -d)
export TMPDIR OMPI_MCA_btl_vader_backing_directory="$TMPDIR"
exec sh -c "$*"
