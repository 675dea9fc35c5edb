"""Random loops on the kernels, against XLA's own scan. random_loops/ says how they are drawn.

test_fuse_uncompiled.py checks many more of them, far faster, and says how to make a long run.
"""

import jax
from random_loops import verdicts
from random_loops.mixed_precision import draw_loop
from random_loops.recipes import draw_recipe


def test_a_random_loop_is_right_and_fused_if_in_scope(loop_seed, request):
    if loop_seed % 50 == 49:
        jax.clear_caches()  # or a long run would keep every program that it has compiled
    recipe = draw_recipe(loop_seed)
    print(recipe)
    reason = verdicts.check(recipe)
    request.node.user_properties.append(("fused", reason is None))


def test_a_random_loop_with_a_16_bit_product_keeps_the_rest_in_float32(mixed_loop_seed):
    loop = draw_loop(mixed_loop_seed)
    print(loop)
    verdicts.check_mixed(loop)
