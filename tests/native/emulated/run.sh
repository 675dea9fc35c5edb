#!/usr/bin/env bash
# Runs the GPU kernels' source on the CPU, under AddressSanitizer and UBSan. Needs GCC 12 or later,
# and what ../common.sh says. machine.h says how, and what that can show.
#
#   run.sh [STRIDE [SEED [PATTERN]]]    as in ../gpu/main.cc; STRIDE is 54 unless given
set -euo pipefail
source "$(dirname "$0")/../common.sh"

write_programs
build_checks
share_cases "$build/check_gpu" "${1:-54}" "${2:-0}" "${3:-}"
