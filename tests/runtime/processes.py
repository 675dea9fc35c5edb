"""Runs Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import jaxrnn

PACKAGE = Path(jaxrnn.__file__).parent
# A checkout may have borrowed its extension modules from another folder.
PATH = os.pathsep.join(str(Path(folder).parent) for folder in jaxrnn.__path__)


def start(*arguments, cwd=None, **environment):
    """Python, where it finds the jaxrnn under test after any in `cwd`. None unsets a variable."""
    merged = {**os.environ, "PYTHONPATH": PATH, **environment}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    with process:
        try:
            done = subprocess.CompletedProcess(
                process.args, status, *process.communicate(timeout=300)
            )
        finally:
            process.kill()
    assert process.returncode == status, f"{process.returncode}\n{done.stdout}{done.stderr}"
    return done


def python(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)
