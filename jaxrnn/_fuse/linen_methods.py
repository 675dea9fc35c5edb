"""`fuse` of a method of a Linen module, as a lifted transformation like `nn.jit`.

Such a method is not pure: it reads and writes its module's variables. Lifting runs it on a clone of
the module, so that the variables and random streams are arguments and results of what is fused.
"""

import functools
import sys
from collections.abc import Callable

from jaxrnn._core.types import PyTree
from jaxrnn._fuse.arguments import flatten
from jaxrnn._fuse.fuser import Fuser

TreeFunction = Callable[..., PyTree]


def is_bound_module(value: object) -> bool:
    """Whether it is a Linen module within `init` or `apply`, or after `bind`."""
    module = getattr(sys.modules.get("flax.linen"), "Module", ())
    return isinstance(value, module) and vars(value).get("scope") is not None


def call_lifted(
    fuser: Fuser, method: TreeFunction, module: object, /, *args: object, **kwargs: object
) -> PyTree:
    """`method(module, *args, **kwargs)` under `fuser`."""
    nn, lift = sys.modules["flax.linen"], sys.modules["flax.core.lift"]
    # Lifting would drop the keywords and sort the dicts, so it is given only the leaves.
    leaves, rebuild = flatten((args, kwargs))
    in_scope = nn.module.wrap_method_once(method)

    @functools.wraps(in_scope)
    def of_leaves(clone: object, leaves: list[object]) -> PyTree:
        args, kwargs = rebuild(iter(leaves))
        return in_scope(clone, *args, **kwargs)

    def transform(of_scopes: TreeFunction) -> PyTree:
        def packed(enter: TreeFunction, leave: TreeFunction, *args: PyTree) -> PyTree:
            def pure(variables: PyTree, streams: PyTree, leaves: list[object]) -> PyTree:
                scopes = enter(variables, streams)
                return of_scopes(scopes, leaves), leave(scopes)

            return fuser.call(pure, args, {}, owner=method)

        every = (True,)  # one group, with all collections or streams
        return lift.pack(packed, every, every, every)

    return nn.transforms.lift_transform(transform, of_leaves)(module, leaves)
