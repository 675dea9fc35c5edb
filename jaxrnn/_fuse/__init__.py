"""`fuse`: finds the recurrent loops of a function, splits them, and reads each cycle as a step.

docs/compiler.md follows one loop through all of this.

Around the loops:
  functions    the public names; `modules` keeps a module a module
  compare      runs a function both ways; `comparison` is its result
  fuser        one call of a fused function; `arguments` and `nnx_objects` pass in and out
  leaks        refuses a function that changes a library's state; `linen_methods` lifts Linen's
  eager        outside `jit`, a cache of rewritten loops
  rewrite      walks a jaxpr to the loops that its `contents` show, and takes or leaves each
  findings     records, warnings and errors; `blame` tells our bugs from obstacles
  containers   rebuilds what is around a loop: `jit`, `cond`, `shard_map`, custom rules
  written      a scan that is left, in chunks of time
  replacement  the jaxpr that stands for a loop, or its obstacles
  choice       between a `fused_loop` and the scan, by estimates of their time and `memory`

From a loop to its steps, by the list in `passes`:
  loop         a scan's body as a flat `graph`, and the cycles among its carries
  simplify     that graph with `joins` split, `idioms` rewritten and `casts` delayed
  lookups      and `sparse` make dense products; `foreign` opens other libraries' primitives
  split        one stage for each cycle; `clocks` keep their bits
  recognise    a cycle as a step, in a `domain` that fits it
  reading      its states, products and `reductions`; `custom` reads the user's rules
  reader       follows `views` of elements back through `layouts`, and makes `scalars` of the rest
  step_passes  from that step to the ports that the time loops have

Running them:
  stages       each stage in turn, with all that is hoisted on a `timeline`
  keys         the stage that splits a sample's key
  launch       a step as a call of the kernels, with its arrays in their layout (`frame`)
  magnitudes   says where float32 needs its whole range
  mapped       gives what a rule sees before the first step the axes that `vmap` gives it in a scan
"""
