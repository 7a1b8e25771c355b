#!/bin/sh
# Runs drills over and over. The directory and output of each one that fails are kept in FOLDER.
set -eu

if [ $# -lt 4 ]; then
    echo "usage: $0 REKNIT ROUNDS FOLDER DRILL.yaml..." >&2
    exit 2
fi
reknit=$1 rounds=$2
mkdir -p "$3"
folder=$(mktemp -d "$3/XXXXXX")
shift 3

failures=0
for round in $(seq "$rounds"); do
    started=$(date +%s)
    for drill in "$@"; do
        run=$folder/$(basename "$drill" .yaml)-$round
        if "$reknit" drill "$drill" --dir "$run" >"$run.log" 2>&1; then
            rm -r "$run" "$run.log"
        else
            failures=$((failures + 1))
            cat "$run.log"
        fi
    done
    echo "Round $round of $rounds: $# drills in $(($(date +%s) - started)) s, $failures failed so far"
done
[ "$failures" -eq 0 ] && rmdir "$folder"
