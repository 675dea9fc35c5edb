"""Under the options that JAX is moving to, every loop fuses and has its record as without them."""

import os
import subprocess
import sys
from pathlib import Path

import jax


def test_with_the_new_custom_functions_and_checkpoints():
    """The options must be set before JAX and jaxrnn define their custom functions, at import."""
    options = ["JAX_REMAT3"]
    if "jax_custom_jvp3" in jax.config.values:  # Before it, JAX cannot linearize its custom_vjp3.
        options += ["JAX_CUSTOM_JVP3", "JAX_CUSTOM_VJP3"]
    environment = os.environ | dict.fromkeys(options, "1")
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process has the GPU too.
    cases = Path(__file__).with_name("hijax_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-4000:]
