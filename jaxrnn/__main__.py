"""`python -m jaxrnn`: describes this installation, and checks its kernels on this machine."""

import sys

from jaxrnn._self_test import main

if __name__ == "__main__":
    sys.exit(main())
