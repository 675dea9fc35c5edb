"""Row kernels: a scan whose rows never meet, as one GPU kernel that runs all of its steps.

A scan passes through these modules in turn. docs/rows.md describes the method.

    scans       maps it, and has `gradient` differentiate it, which gives other scans
    lowering    takes one scan through the following
    reading     its body as a step, in the operations of `arrays`, by way of `expansions`,
                `complex_functions` and `simplifying`
    keys        gives a random key in the carry a loop of its own
    hoisting    moves to XLA what need not be in the loop
    axes        finds the rows, and gives the step of one row
    operation   the primitive that calls the kernel
    kernel      chooses a team, and prints the loop around the step
    printer     prints the step, with `carries`, `reductions` and `windows`, on `code`, `indices`
                and `spelling`
"""
