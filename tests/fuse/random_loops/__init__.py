"""Random recurrent loops, for test_fuse_properties.py.

A seed gives a `Recipe` (recipes.py): plain data that says which parts (parts.py) the loop has, and
which twists (twists.py) it applies to which of its values. bodies.py turns a recipe into a step,
programs.py puts that into a scan with its gradient, and verdicts.py compares the fused program with
the plain one. mixed_precision.py has a smaller family of loops with 16-bit products.

A failing test prints its recipe. To reduce it, paste it into `verdicts.check(Recipe(...))` and
delete arguments while it still fails: every default is the simplest choice.
"""
