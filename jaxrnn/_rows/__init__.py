"""Row kernels: a scan whose rows never meet, as one GPU kernel that runs all of its steps.

A scan passes through these modules in turn. docs/rows.md describes the method.

    scans       maps it, and has `gradient` differentiate it, which gives other scans
    matrices    prepares one whose state is a matrix
    lowering    takes one scan through the following
    reading     its body as a step, in the operations of `arrays`, by way of `expansions`,
                `complex_functions` and `simplifying`
    keys        gives a random key in the carry a loop of its own
    hoisting    moves to XLA what need not be in the loop
    axes        finds the rows, and gives the step of one row
    tiles       does so for a matrix, which it divides among blocks and threads
    operation   the primitive that calls the kernel
    kernel      chooses a team, and prints the loop around the step
    tile_kernel prints it for a matrix in tiles. Both use `frame`.
    printer     prints the step, with `carries`, `reductions` and `windows`, on `code`, `indices`
                and `spelling`
"""
