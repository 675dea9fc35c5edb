#!/usr/bin/env bash
# Builds and runs the standalone check of the CPU kernels. common.sh says what it needs.
#
#   run.sh sanitize   this machine's instruction sets, under AddressSanitizer and UBSan
#   run.sh neon       cross-compiled and emulated; Debian packages g++-aarch64-linux-gnu, qemu-user
#   run.sh plain      this machine's instruction sets, optimised as in a release; obeys $CXX
set -euo pipefail
source "$(dirname "$0")/common.sh"

check() { # the command that runs the program, then cmake's options
  write_programs
  build_checks "${@:2}"
  $1 "$build/check_kernels" "$programs"
}

# An inline function that several instruction sets share is linked once, from any one of them.
check_nothing_is_shared() {
  for set in avx2 avx512; do
    for object in $(find "$build" -path "*cpu_$set*" -name '*.o'); do
      if nm --demangle --defined-only "$object" | grep ' [TW] ' | grep -v "cpu::$set::"; then
        echo "The $set kernels define these functions outside their namespace." >&2
        exit 1
      fi
    done
  done
}

case "${1:-}" in
sanitize)
  check env -DCMAKE_CXX_FLAGS="-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
  check_nothing_is_shared # only now, with nothing inlined, would it show
  ;;
neon)
  check qemu-aarch64 -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
  ;;
plain)
  check env -DCMAKE_BUILD_TYPE=Release
  ;;
*)
  echo "usage: $0 sanitize|neon|plain" >&2
  exit 2
  ;;
esac
