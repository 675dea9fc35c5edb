"""Recurrent loops of public code bases, restated from their mathematics, with and without `fuse`.

Each module but `parts`, `measure` and `__main__` is one table of loops. In a loop's docstring,
"default" means that the real sizes are the code base's own, and "chosen" that it leaves them to
its user.
"""
