"""One step of a loop, in the one form that every front end makes and every back end takes.

step        `Value` and `Step`: how to build, compare, print and verify them
operations  the table of all that is known of each operation
tracing     a JAX function or a jaxpr, as a step
functions   what a step calls but the table does not list, such as a function with a custom rule
evaluation  a step, run on arrays
derivative  a step's derivative, as another step
ranges      the least and the most that each value can be
lowering    a step in the operations that the kernels have, simplified
maths, rounding   the few operations that JAX does not have
"""
