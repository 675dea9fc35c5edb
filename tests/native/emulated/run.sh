#!/usr/bin/env bash
# Runs the GPU source that CUDA and HIP share on the CPU, under AddressSanitizer and UBSan.
# Needs GCC 12 or later. hip/hip_runtime.h says how, and what that can show.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
cd "$here/../../../native"

check() { # its sources
  g++ -std=c++17 -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all \
    -Wall -Wextra -Werror -Wno-unknown-pragmas -Wno-unused-variable -DJAXRNN_ROCM -D__HIPCC__ \
    -I. -I"$here" -include hip/hip_runtime.h -x c++ "$@" -o "$build/check"
  "$build/check"
}

check "$here/check_portable.cc" plan/portable_plan.cc
check "$here/check_expand.cc" gpu/expand*.cu cpu/expand.cc
