"""`fuse`: finds the recurrent loops of a function, splits them and recognises their cells.

functions   the public names; `arguments` sorts what they are given
rewrite     walks a jaxpr, and takes or leaves each loop
loop        a scan's body as a `graph`, and the cycles among its carries
split       one stage a cycle, with all else moved out (`timeline`) within a bound (`memory`)
recognise   a cycle as a cell: `terms` over `views`, with `custom` rules and `gates`
launch      a recognised cell as a call of the kernels
"""
