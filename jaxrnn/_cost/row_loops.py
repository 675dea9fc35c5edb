"""The work of a row kernel, from what its printer counted."""

import jax
from jax.extend.core import JaxprEqn

from jaxrnn._cost.flat import Buffer, local_shape, type_of
from jaxrnn._cost.fusion import Fusion
from jaxrnn._cost.rates import Machine
from jaxrnn._rows import operation

PRIMITIVE = operation.row_scan.primitive


def describe(kernel: Fusion, eqn: JaxprEqn, machine: Machine) -> list[Buffer]:
    """Fills in the kernel, and returns the buffers that it reads."""
    shards = [jax.ShapeDtypeStruct(local_shape(a), a.dtype) for a in map(type_of, eqn.invars)]
    printed = operation.kernel_for(eqn.params["call"].settings.row, machine.platform, shards)
    kernel.own.work["row_cycle"], kernel.threads = printed.cycles, 1
    kernel.own.work["wasted_sector"] = printed.wasted_sectors
    return kernel.root.inputs
