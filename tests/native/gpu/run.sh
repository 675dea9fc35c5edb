#!/usr/bin/env bash
# Checks the kernels on an NVIDIA GPU, without JAX, so that a sanitizer sees nothing else.
# ../common.sh says what it needs.
#
#   run.sh build                                 only compiles the check, which needs no GPU
#   run.sh plain [STRIDE [SEED [PATTERN]]]       see main.cc
#   run.sh memcheck|racecheck [STRIDE ...]       the same, under that tool of compute-sanitizer
#
#   JAXRNN_NVRTC       the path of libnvrtc, if it is not the toolkit's
#   JAXRNN_CACHE_DIR   where kernels are kept, so that a later run need not compile them
#   JAXRNN_CHECK_GPU   a check_gpu that is built already
set -euo pipefail
source "$(dirname "$0")/../common.sh"

case "${1:-}" in
build | plain) runner=(env) ;;
memcheck | racecheck) runner=(compute-sanitizer --tool "$1" --error-exitcode 1) ;;
*)
  echo "usage: $0 build|plain|memcheck|racecheck [STRIDE [SEED [PATTERN]]]" >&2
  exit 2
  ;;
esac

[ -n "${JAXRNN_CHECK_GPU:-}" ] || build_checks
[ "$1" != build ] || exit 0
write_programs
export JAXRNN_NVRTC=${JAXRNN_NVRTC:-${CUDA_HOME:-/usr/local/cuda}/lib64/libnvrtc.so}
export JAXRNN_CACHE_DIR=${JAXRNN_CACHE_DIR:-$build/kernels}
share_cases "${JAXRNN_CHECK_GPU:-$build/check_gpu}" "${2:-1}" "${3:-0}" "${4:-}" "${runner[@]}"
