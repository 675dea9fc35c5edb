"""What the table and steps that compare by value give to a whole loop."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad

import jaxrnn
from jaxrnn._core import jaxprs
from jaxrnn._dense import passes
from jaxrnn._step import operations

R, XS = jax.ShapeDtypeStruct((8, 8), "float32"), jax.ShapeDtypeStruct((5, 2, 8), "float32")


def fused(activation):
    def loop(r, xs):
        def step(h, x):
            return (activation(h @ r + x),) * 2

        return jax.lax.scan(step, xs[0], xs)[1].sum()

    return jaxrnn.fuse(loop, implementation="native")


def test_a_new_operation_needs_only_its_entry(monkeypatch):
    cube = Primitive("cube")
    cube.def_abstract_eval(lambda x: x)
    ad.defjvp(cube, lambda dx, x: dx * (3 * x * x))
    with pytest.raises(jaxrnn.NotFused, match="`cube`"):
        jaxrnn.explain(fused(cube.bind), R, XS)

    entry = operations.Op(cube.bind, expand=lambda s, x: s("mul", s("mul", x, x), x))
    for table in (operations._PRIMITIVES, operations.OPERATIONS):
        monkeypatch.setitem(table, "cube", entry)
    records = jaxrnn.explain(jax.grad(fused(cube.bind)), R, XS)
    loops = {r.op: r.implementation for r in records if r.op.startswith("scan")}
    assert loops == {"scan_forward": "native", "scan_backward": "native"}


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu, jax.nn.hard_sigmoid])
def test_a_loop_that_is_read_twice_gives_equal_cells(activation):
    """That is what lets the layers of a stack run side by side."""

    def cell():
        equations = jax.make_jaxpr(fused(activation))(R, XS).eqns
        inner = (eqn for top in equations for eqn in jaxprs.nested(top))
        return next(e for e in inner if e.primitive is passes.forward.primitive).params["call"]

    first, second = cell(), cell()
    assert first.settings.cell.step is not second.settings.cell.step
    assert first.settings == second.settings
