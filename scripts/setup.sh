# Sourced by the scripts beside it. `set_up EXTRAS` makes a virtual environment with the JAX that
# suits this machine's GPU, builds jaxrnn into it, and puts it on PATH. Later calls rebuild only
# when the native sources or the version have changed.
#
#   JAXRNN_VENV   where the environment lives (default: .venv in the checkout)
#   PYTHON        the interpreter to make it from (default: the first one from 3.11 on)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fail() {
  echo "error: $*" >&2
  exit 1
}

# find_python VERSION...: prints an interpreter of the first of these versions that is installed.
find_python() {
  local version candidate pyenv_root
  pyenv_root=$(pyenv root 2>/dev/null) || pyenv_root=/nonexistent
  for version in "$@"; do
    for candidate in "python$version" "$pyenv_root/versions/$version".*/bin/python \
      "$(uv python find --system "$version" 2>/dev/null)"; do
      "$candidate" -c 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' \
        2>/dev/null && return
    done
  done
  return 1
}

# make_venv FOLDER
make_venv() {
  "$1/bin/python" -m pip --version >/dev/null 2>&1 && return
  local python
  python=${PYTHON:-$(find_python 3 3.13 3.12 3.11 3.14)} ||
    fail "jaxrnn needs Python 3.11 or later. Install it, or set PYTHON to its path."
  echo "Making a virtual environment in $1" >&2
  "$python" -m venv "$1" ||
    fail "$python cannot make a virtual environment. On Debian and Ubuntu: apt install python3-venv"
}

check_build_tools() {
  [ -n "${CXX:-}" ] || command -v c++ >/dev/null ||
    fail "jaxrnn needs a C++ compiler. On Debian and Ubuntu: apt install g++"
  [ -f "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] ||
    fail "jaxrnn needs Python's headers. On Debian and Ubuntu: apt install python3-dev"
}

source_digest() {
  (cd "$root" && grep '^__version__' jaxrnn/__init__.py &&
    find CMakeLists.txt pyproject.toml cmake native -type f ! -name '*.pyc' |
    LC_ALL=C sort | xargs cksum) | cksum | cut -d' ' -f1
}

set_up() {
  local venv=${JAXRNN_VENV:-$root/.venv} jax built
  make_venv "$venv"
  venv=$(cd "$venv" && pwd)
  export PATH="$venv/bin:$PATH"
  jax=$(python "$root/scripts/choose_jax.py")
  built=$venv/jaxrnn-wheel/$(source_digest)
  if [ ! -d "$built" ]; then
    check_build_tools
    echo "Building jaxrnn. This takes a minute or two." >&2
    rm -rf "$venv/jaxrnn-wheel"
    python -m pip wheel -qq --no-deps --wheel-dir "$built.partial" "$root"
    python -m pip install -qq --no-deps --force-reinstall "$built.partial"/*.whl
    mv "$built.partial" "$built"
  fi
  echo "Checking the dependencies ($jax; $1)" >&2
  python -m pip install -qq "$jax" "$(echo "$built"/*.whl)[$1]"
  # The checkout's Python code, which finds the extension modules in the installed copy.
  export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
}
