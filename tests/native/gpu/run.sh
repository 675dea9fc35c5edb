#!/usr/bin/env bash
# Checks the recurrence's kernels on a GPU, without JAX, so that a sanitizer sees nothing else.
# Needs cmake and CUDA's toolkit. CUDAARCHS names the architecture, 90a-real unless it is set.
#
#   run.sh build                                 only compiles, which needs no GPU
#   run.sh plain [STRIDE [SEED [PATTERN]]]       see check_tensor.cc
#   run.sh memcheck|racecheck [STRIDE ...]       the same, under that tool of compute-sanitizer
set -euo pipefail

case "${1:-}" in
build) runner=(test -x) ;;
plain) runner=(env) ;;
memcheck | racecheck) runner=(compute-sanitizer --tool "$1" --error-exitcode 1) ;;
*)
  echo "usage: $0 build|plain|memcheck|racecheck [STRIDE [SEED [PATTERN]]]" >&2
  exit 2
  ;;
esac

build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
CUDAARCHS=${CUDAARCHS:-90a-real} \
  cmake -S "$(dirname "$0")" -B "$build" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release >/dev/null
cmake --build "$build" --parallel "$(getconf _NPROCESSORS_ONLN)" >/dev/null
"${runner[@]}" "$build/check_portable"
"${runner[@]}" "$build/check_tensor" "${@:2}"
