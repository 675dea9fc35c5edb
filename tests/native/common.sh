# What the three run.sh share. They need cmake, a C++ compiler, and a `python` that imports jaxrnn.
#
#   JAXRNN_CHECK_DIR        a folder in which to keep one script's build between runs
#   JAXRNN_CHECK_PROGRAMS   a file from write_programs.py, in place of running that
#   JAXRNN_CHECK_JOBS       how many processes run at once; one to a core unless it is set

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
build=${JAXRNN_CHECK_DIR:-$scratch/build}
programs=${JAXRNN_CHECK_PROGRAMS:-$scratch/programs.txt}
jobs=${JAXRNN_CHECK_JOBS:-$(getconf _NPROCESSORS_ONLN)}

build_checks() { # cmake's options
  cmake -S "$(dirname "$0")" -B "$build" --log-level=WARNING "$@" >/dev/null
  cmake --build "$build" --parallel "$jobs" >/dev/null
}

write_programs() {
  [ -n "${JAXRNN_CHECK_PROGRAMS:-}" ] ||
    JAX_PLATFORMS=cpu python "$(dirname "${BASH_SOURCE[0]}")/write_programs.py" "$programs"
}

# share_cases CHECK_GPU STRIDE SEED PATTERN [RUNNER...]: see gpu/main.cc.
share_cases() {
  local claims pids=() status=0
  claims=$(mktemp -d -p "$scratch")
  for _ in $(seq "$jobs"); do
    "${@:5}" "$1" "$programs" "$claims" "$2" "$3" "$4" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  echo "$(ls "$claims" | wc -l) cases: $([ $status = 0 ] && echo all right || echo FAILED)"
  return $status
}
