#!/usr/bin/env bash
# Runs the GPU kernels' source on the CPU, under AddressSanitizer and UBSan. Needs cmake, and GCC 12
# or later. machine.h says how, and what that can show.
#
#   run.sh [STRIDE [SEED [PATTERN]]]    as in ../gpu/check_tensor.cc; STRIDE is 7 unless given
set -euo pipefail

build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
cmake -S "$(dirname "$0")" -B "$build" --log-level=WARNING >/dev/null
cmake --build "$build" --parallel "$(getconf _NPROCESSORS_ONLN)" >/dev/null

"$build/check_portable"
"$build/check_expand"

# Side by side, each line under its architecture's name.
check_tensor() { "$build/check_tensor_$1" "${2:-7}" "${@:3}" 2>&1 | sed -u "s/^/sm_$1: /"; }
check_tensor 90 "$@" &
status=0
check_tensor 100 "$@" || status=1
wait $! || status=1
exit $status
