"""PyTorch at its best: cuDNN on a GPU, oneDNN on a CPU."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import torch

from benchmarks.accuracy import NUMERICS, PEER_SLACK, failure, verdict
from benchmarks.contenders import NotApplicable
from benchmarks.timing import on_gpu, time_calls
from benchmarks.workloads import Tensors, Workload

_NAMES = {
    "input": "weight_ih",
    "recurrent": "weight_hh",
    "bias": "bias_ih",
    "recurrent_bias": "bias_hh",
}

Results = dict[str, torch.Tensor]

# Without this, flatten_parameters skips bfloat16 and cuDNN repacks the weights on every call.
getattr(torch.backends.cudnn, "CUDNN_TENSOR_DTYPES", set()).add(torch.bfloat16)


def measure(
    workload: Workload, dtype: str, train: bool, inputs: Tensors, reference: Tensors, budget: float
) -> dict[str, Any]:
    """The fastest way that agrees with the reference: eager or CUDA graph, either 16-bit type."""
    if workload.members or workload.resets:
        raise NotApplicable("no vmap or resets")
    if on_gpu() and not torch.cuda.is_available():
        raise RuntimeError("this build of PyTorch cannot use the GPU")
    torch.backends.cudnn.allow_tf32 = dtype != "highest"
    torch.backends.cuda.matmul.allow_tf32 = dtype != "highest"
    given, expected = _to_torch(inputs), _to_torch(reference)
    attempts: list[dict[str, Any]] = []
    sixteen = ["float16", "bfloat16"]
    for name in sixteen if dtype in sixteen and on_gpu() else [dtype]:
        for way in ("graph", "eager") if on_gpu() else ("eager",):
            best = min((a["ms"] for a in attempts if a["status"] == "ok"), default=math.inf)
            try:
                # One side stream for everything: a capture may not touch the default stream.
                with torch.cuda.stream(_stream()) if on_gpu() else contextlib.nullcontext():
                    call, input_bytes = _layer(workload, NUMERICS[name].dtype, train, given)
                    attempt = _prepare_and_time(call, way, expected, name, budget, best)
                    if on_gpu() and way == "eager":
                        attempt["peak_bytes"] = input_bytes + _peak_bytes(call)
            except Exception as error:
                attempt = failure(error)
            attempts.append({"kernel": f"{name} {way}", **attempt})
    good = [a for a in attempts if a["status"] == "ok"]
    record = {**min(good, key=lambda a: a["ms"])} if good else {**attempts[-1]}
    if peaks := [a["peak_bytes"] for a in good if "peak_bytes" in a]:
        record["peak_bytes"] = min(peaks)
    if good and (bad := [a for a in attempts if a not in good]):
        record["note"] = "; ".join(f"{a['kernel']} {a['status']}: {a['note']}" for a in bad)
    return record | {"attempts": attempts}


@functools.cache
def _stream() -> Any:
    return torch.cuda.Stream()


def _to_torch(tensors: Tensors) -> Results:
    """The same memory, under PyTorch's names and with its transposed matrices."""
    tensors = jax.tree.map(torch.from_dlpack, jax.block_until_ready(tensors))
    named = {"x": tensors.x, "y": tensors.y}
    for index, layer in enumerate(tensors.params or []):
        for weights, suffix in zip(layer, ("", "_reverse"), strict=False):
            named |= {f"{_NAMES[k]}_l{index}{suffix}": w.t() for k, w in weights.items()}
    return named


def _layer(
    w: Workload, dtype_name: str, train: bool, given: Results
) -> tuple[Callable[[], Results], int]:
    """One pass as a function, and the bytes of its inputs."""
    dtype = getattr(torch, dtype_name)
    x, dy = (given[name].to(dtype, copy=True) for name in "xy")
    module = getattr(torch.nn, w.cell.upper())(
        w.inputs, w.hidden, w.layers, bidirectional=w.directions == 2, device=x.device, dtype=dtype
    )
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(given[name] if name in given else torch.zeros_like(parameter))
    module.train(train).flatten_parameters()
    leaves = {"x": x.requires_grad_(train), **dict(module.named_parameters())}

    def infer() -> Results:
        with torch.no_grad():
            return {"y": module(x)[0]}

    def differentiate() -> Results:
        y = module(x)[0]
        gradients = torch.autograd.grad(y, list(leaves.values()), dy)
        return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}

    input_bytes = sum(leaf.nbytes for leaf in leaves.values()) + train * dy.nbytes
    return differentiate if train else infer, input_bytes


def _prepare_and_time(
    call: Callable[[], Results], way: str, expected: Results, dtype: str, budget: float, best: float
) -> dict[str, Any]:
    results = call()
    timed: Callable[[], Any] = call
    if way == "graph":
        graph = torch.cuda.CUDAGraph()
        # JAX's threads poll their own events, which a capture in the default mode would forbid.
        with torch.cuda.graph(graph, stream=_stream(), capture_error_mode="thread_local"):
            results = call()
        timed = graph.replay
        timed()
    errors = [
        (result.float() - expected[name]).norm() / expected[name].norm().clamp(min=1e-19)
        for name, result in results.items()
        if name in expected
    ]
    error = torch.stack(errors).nan_to_num(math.inf).max().item()
    record = verdict(error, PEER_SLACK * NUMERICS[dtype].tolerance)
    return record | {"ms": time_calls(timed, _wait, budget, give_up_above=best)}


def _peak_bytes(call: Callable[[], Results]) -> int:
    """Results and temporaries of one call."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _wait(call())
    return torch.cuda.max_memory_allocated() - before


def _wait(_: Any) -> None:
    if on_gpu():
        torch.cuda.synchronize()
