"""Times jaxrnn beside its peers. Run `python -m benchmarks --help` from the checkout."""

import os

# PyTorch shares the GPU, and JAX would otherwise take three quarters of it at start-up.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
