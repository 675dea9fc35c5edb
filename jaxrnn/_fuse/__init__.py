"""`fuse`: finds the recurrent loops of a function, splits them and recognises their cells.

functions   the public names; `modules` keeps a module a module
fuser       one call of a fused function; `arguments` sorts what it is given
eager       outside `jit`, a cache of rewritten loops, by their `fingerprint`
rewrite     walks a jaxpr to the loops that its `contents` show, and takes or leaves each
findings    records, warnings and errors; `blame` tells our bugs from obstacles
written     a scan that is left, in chunks of time
containers  rebuilds what is around a loop: `jit`, `cond`, `shard_map`, custom rules
loop        a scan's body as a `graph`, and the cycles among its carries
simplify    that graph with `joins` split, `idioms` rewritten and `casts` delayed
replacement the jaxpr that stands for a loop: a `fused_loop`, or the scan
choice      between those, by estimates of their time and `memory`
split       one stage a cycle, with all else moved out, onto a `timeline`; `clocks` keep their bits
recognise   a cycle as a cell: `terms` over `views`, with `custom` rules and `gates`
launch      a recognised cell as a call of the kernels, in their layout (`frame`); `magnitudes`
            says where float32 needs its whole range
mapped      gives what a rule sees before the first step the axes that `vmap` gives it in a scan
"""
