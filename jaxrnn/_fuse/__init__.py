"""`fuse`: finds the recurrent loops of a function, splits them and recognises their cells.

functions   the public names; `arguments` sorts what they are given
rewrite     walks a jaxpr, and takes or leaves each loop
containers  rebuilds what is around a loop: `jit`, `cond`, `shard_map`, custom rules
loop        a scan's body as a `graph`, and the cycles among its carries
simplify    that graph with products split and `idioms` rewritten
replacement the jaxpr that stands for a loop, within a bound on `memory`
split       one stage a cycle, with all else moved out, onto a `timeline`
recognise   a cycle as a cell: `terms` over `views`, with `custom` rules and `gates`
launch      a recognised cell as a call of the kernels, in their layout (`frame`)
"""
