"""Imported first in a process of its own, this sends jaxrnn's calls to fake_cuda.cc's card 1.

Programs are lowered as for CUDA, and XLA's CPU runtime runs them. Their results mean nothing.
"""

import ctypes
import functools

import jax
from jax.interpreters import mlir

from jaxrnn._core.explain import DESCRIBERS
from jaxrnn._core.primitive import Operation
from jaxrnn._runtime import native

NAMES = (
    "forward",
    "backward",
    "expand",
    "sum_copies",
    "to_half",
    "columns_to_half",
    "finish_product",
    "rows",
)
TARGETS = [f"jaxrnn_{name}" for name in NAMES]

cuda = native.modules["cuda"]
fake = ctypes.CDLL("libcuda.so.1")
handlers = (ctypes.c_void_p * 2 * len(TARGETS)).in_dll(fake, "handlers")
prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
address_in = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))

for i, target in enumerate(TARGETS):
    stages = cuda.targets()[target]
    handlers[i][:] = [address_in(stages[name], None) for name in ("initialize", "execute")]
    stages["execute"] = jax.ffi.pycapsule(fake[f"drive_{i}"])
    jax.ffi.register_ffi_target(f"fake_{target}", stages)


def call_the_fake(target, *rest, ffi_call=jax.ffi.ffi_call, **options):
    return ffi_call(f"fake_{target}" if target in TARGETS else target, *rest, **options)


jax.ffi.ffi_call = call_the_fake
native.device = lambda platform: native._describe("cuda", 1) if platform == "cuda" else None
for primitive, describe in DESCRIBERS.items():
    if isinstance(operation := getattr(describe, "__self__", None), Operation):
        mlir.register_lowering(primitive, functools.partial(operation._lower, "cuda"), "cpu")
