#!/bin/sh
# Runs a compiler, and fails if it has anything to say. ptxas reports serialized wgmma as mere information,
# which no -Werror catches.
report=$("$@" 2>&1) && [ -z "$report" ] && exit 0
printf '%s\n' "$report" >&2
exit 1
