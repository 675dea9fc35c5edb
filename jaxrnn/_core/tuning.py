"""Every measured number on which a choice depends. None changes a result beyond its rounding.

They were measured on an H100 or an H200, and on an AMD EPYC with AVX-512. On another machine,
`python -m benchmarks.fit_rates` fits `RATES` anew, and `python -m benchmarks.fit_thresholds` times
the layers whose program a threshold decides, with that threshold halved and doubled.

A pair is (on a CPU, on a GPU). The planners' own costs are in native/plan.
"""

# The products around the time loop. A *position* is one step of one batch row, *features* are the
# rows of W or R, and *columns* are those of the gates, in all directions.

# float32 as float16, on CUDA. Below these, converting costs more than the product gains.
HALF_POSITIONS, HALF_FEATURES, HALF_MULTIPLICATIONS = 512, 256, 10**9
HALF_COLUMNS, HALF_GRADIENT_COLUMNS = 1024, 1536  # of x·W, and of the gradients
HALF_COPY_BYTES = 32 * 2**20  # a float16 copy of up to this size adds little to the peak memory
HALF_LARGE_COPY_FEATURES = 512  # a narrower layer gains too little for a larger copy
HALF_LOOP_SLOWDOWN = 1.02  # the factor by which a loop may slow down to take x·W's scales

# XLA's own products, on CUDA.
ARRANGED_POSITIONS = 2048  # with fewer, one product beats two, and cuBLAS's workspace sets the peak
APART_FEATURES = 512  # with fewer, a 16-bit layer gains if the gradients of W and R are one product
PADDED_MULTIPLICATIONS = 10**9  # with fewer, padding gains only on rows that end within a word
PADDED_GRADIENT_FEATURES = 256  # from here, a 16-bit gradient of the gates is worth a padded copy
PADDED_LONG_ROW = 256  # numbers, from which a row that is copied anyway gains by a rounder size

# Our product on the CPU.
CPU_SIDE = 16  # rows, columns and depth. With fewer, packing is most of the work.
CPU_SHALLOW_ROWS = 2048  # then any depth will do: XLA would copy its x·W on the way to the loop
CPU_MULTIPLICATIONS = 2**22

# A time loop that forms x·W itself.
INSIDE_GPU_ROWS = 64  # with fewer, no GPU gains, so its planner is not asked
INSIDE_CPU_ROWS = 16  # for each core. Fewer would wait for W, which each step reads anew.
INSIDE_CPU_BYTES = 8 * 2**20  # of W and R together, so that they stay in the cache

# A long loop with no `chunk_size` runs in chunks of time. A chunk takes CHUNK_BYTES, but has enough
# steps to pay for starting its kernels and loading their weights, and no more than that needs.
CHUNK_BYTES = 120 * 2**20
CHUNK_FEWEST_STEPS, CHUNK_MOST_STEPS = 256, 2048
UNCHUNKED_BYTES = 16 * 2**20  # a loop that takes no more stays whole, however long it is

# Stacked layers side by side, on CUDA.
OVERLAP_STEPS = 128  # no shorter loop gains enough to pay for its launches
OVERLAP_MOST_PIECES = 8  # each adds to the time that XLA compiles
OVERLAP_TIME = 0.8  # it must take less than this share of the time of one layer after another
OVERLAP_MEMORY = 1.6  # the factor by which it grows the scratch memory
# In inference, and in training: the time of all passes over that of the forward one; microseconds
# to gather and split the arrays of one launch; those of each loop's small kernels; and how many
# times an operand is copied.
OVERLAP_INFERENCE = 1, 10, 5, 2
OVERLAP_TRAINING = 2.2, 25, 30, 6

# A forward pass in windows of time, which XLA's scan backs up.
WINDOW_WASTE = 0.03  # the share of the scan's time by which a wasted window may lengthen the pass
WINDOW_MARGIN = 1.4  # by which the kernel's share of the scan's time may exceed its estimate
WINDOW_MOST_SHARE = 0.7  # of the scan's time, for a kernel. It keeps the count of windows small.
WINDOW_SHORT_NANOSECONDS = 45e3  # a step that takes less gains by unrolling
WINDOW_UNROLL, WINDOW_MOST_UNROLL = 8, 16  # of that scan: for such a step, and at most

SCAN_UNROLL = 4  # of the scan that runs where no kernel does
SMALL_SCAN_UNROLL = 8  # of one beside a fused loop, so that XLA makes one kernel of those steps
TYPICAL_SIZE = 32  # stands for a symbolic one in an estimate

# Row kernels, by the numbers in a matrix that all rows share.
ROWS_SMALL_MATRIX = 1024  # the kernels with shared weights multiply a larger one faster
ROWS_OUTSIDE_MATRIX = 2048  # XLA multiplies a larger one outside the loop, or adds up its gradient

# What `fuse` promises to take at most, and how much it distrusts its estimates.
PROMISED_SHARE, PROMISED_NANOSECONDS = 1.1, 20e3
TIME_MARGIN = 1.38, 1.25  # the kernels may take so many times their estimate, beside the scan
WORST_MARGIN = 1.2  # likewise on a GPU's slowest values
ONE_WINDOW_MARGIN = 1.3  # and there, if XLA's scan may follow all of a kernel's steps
UNROLLED_BYTE_SHARE = 0.7  # an unrolled scan may move only this share of its estimated bytes
# On a CPU, the work that may take a plain loop only this share of its estimate. Some systems map
# pages cheaply, and XLA sometimes puts several short rows in one vector.
DOUBTED_WORK, DOUBTED_SHARE = ("fresh_byte", "narrow", "reduced_row"), 0.3
# A CPU's threads may share one core until the scheduler's next tick. That lengthens a pass on our
# kernels by up to this share of its time, and by at most so many nanoseconds.
SHARED_CORE_SHARE, SHARED_CORE_NANOSECONDS = 0.6, 1.5e6
DISPATCH_NANOSECONDS = 30e3  # to hand a program to another of a CPU's threads, and its results back
ROWS_GAIN = 1.4  # by which a row kernel must also beat another kernel, whose estimate is often high
NEGLIGIBLE_NANOSECONDS = 5e3  # that a loop may lose
MEMORY_MARGIN = 1.2  # XLA may take so many times the estimated scratch memory

# Where XLA, its libraries and the hardware change their ways, for `jaxrnn._cost`.
NEAR_BYTES = 2**20, 2**22  # an array that fits a core's cache
FAR_BYTES = 2**25  # one that does not fit the shared cache
MAPPED_BYTES = 2**25  # malloc takes so large a block straight from the system
THREAD_NANOSECONDS = 50e3  # of work for each thread of a CPU, as in native/ffi/cpu_tasks.h
PRODUCT_THREAD_NANOSECONDS = 30e3  # likewise, in one of XLA's products
THREAD_BYTES = 2**18  # that each thread of one of XLA's fusions or products moves
HUGE_PAGE_BYTES = 2**22  # our kernels ask for huge pages from here, as in native/cpu/memory.h
OWN_NEAR_BYTES = 2**19  # of weights, which stay in a core's cache beside the rows that pass it
FURTHER_THREAD = 0.6  # what each thread but the first is worth
MEMORY_THREADS = 4  # more do not add to the bandwidth
# XLA on a CPU compiles a loop whole if a step's arrays have under 1024 bytes, and it may fuse away
# half of those that the estimate counts.
INLINED_LOOP_BYTES = 2048
# A CPU schedules more kernels than these on its threads, if one array is larger. XLA's limit is 8,
# which includes its own copies and counters.
IN_ORDER_KERNELS, IN_ORDER_BYTES = 4, 512
# A CPU runs a program with fewer operations on its caller's thread. XLA's limit is 1000, which
# leaves out tanh and the like.
UNDISPATCHED_OPERATIONS = 1100
FUSION_REPEATS = 4  # kernels that each compute one cheap value again
LIBRARY_REDUCTION = 4096  # elements, from which a CPU calls a library for a reduction
TINY_PRODUCT_SIDE = 16  # up to here, a CPU compiles a product as a loop
SHORT_ROW = 8  # numbers, below which a CPU's vectors do not fill
EXACT_PRODUCT = 12  # on a GPU, the time of a product in true float32 or float64 over TF32's
MISALIGNED_PRODUCT = 4  # likewise, of one whose rows are no multiple of 16 bytes
UNHIDDEN_SHARE = 0.25  # of a kernel's arithmetic or memory traffic, whichever is shorter
DRAW_COPIES = 4  # of its result that a random draw takes
LATENCIES = {"cheap": 1, "quotient": 4, "curve": 4, "libm": 20}  # for which a GPU's thread waits

# The nanoseconds that each unit of work takes, on one core of a CPU and on a GPU. Only their ratios
# matter.
RATES: dict[str, tuple[float, float]] = {
    # XLA's control flow and launches
    "step": (2.5, 10000),  # of a loop
    "step_copy": (0, 1100),  # in addition, if a step's input or output is copied by itself
    "branch": (60, 14000),  # a GPU waits for the host to read the predicate
    "launch": (46, 220),  # of a fusion
    "scheduled_launch": (8.4, 0),  # in addition, in a body that a CPU does not simply run in order
    "inlined_launch": (4.3, 0),  # in a loop so small that XLA compiles it whole on a CPU
    "library_launch": (250, 1200),  # of a product, or of anything else that does not fuse
    "kernel_start": (0, 850),  # on the device, in a loop that does not wait for the host
    "product_start": (0, 2000),  # in addition, for a product
    "wake": (22000, 0),  # of the other threads, by one of our kernels
    "fork": (7600, 0),  # by one of XLA's, for which they are often still awake
    "product_fork": (1300, 0),  # by one of its products
    # Memory. "Near" arrays fit a core's cache, and "far" ones do not fit the shared cache.
    "near_byte": (0.0061, 0.00032),
    "byte": (0.008, 0.00023),
    "far_byte": (0.036, 0.00023),
    "fresh_byte": (0.26, 0),  # of scratch so large that each call maps new pages for it
    "huge_byte": (0.04, 0),  # of such scratch that one of our kernels writes
    "shuffled": (0.022, 0.0017),  # an element of a transpose or a gather
    "far_shuffled": (0.22, 0.0017),  # in an array that is not near
    "near_transposed": (0.2, 0),  # an element of an operand that a CPU transposes for a product
    "transposed": (1.2, 0),
    "transposed_row": (4.2, 0),  # in addition, for each of its rows, if they fill no vector
    # XLA's arithmetic, for each element
    "cheap": (0.035, 0.000049),  # an addition
    "pieced": (0.078, 0),  # any operation, in addition, in a fusion that concatenates or pads
    "quotient": (0.022, 0.0002),  # or a square root
    "curve": (0.47, 0.0004),  # tanh or exp, as a polynomial on vectors
    "libm": (1.7, 0.002),  # sin or pow, one number at a time
    "narrow": (0.12, 0),  # any operation, in addition, on rows shorter than a vector
    "short_curve": (0.4, 0),  # a curve outside a loop, for each lane that a short row leaves empty
    "reduced": (0.098, 0.00027),
    "small_reduced": (0.077, 0),  # in addition, in an array too small for a CPU's library
    "reduced_across": (0.11, 0),  # in addition, if the last axis is kept
    "reduced_row": (3, 0.0047),
    "library_tile": (75, 0),  # of each fused operation and leading index, in a 4-axis reduction
    "random": (3.2, 0.005),
    "key": (480, 4100),  # a split or a draw, whatever its size
    # XLA's products
    "multiply_add": (0.0068, 0.0000058),
    "vector_multiply_add": (0.003, 0.00001),  # where one side is a vector, or all is tiny
    "matrix": (12, 1),  # each of a batch
    "factor_byte": (0.000058, 0.00013),  # which a library packs, at every call
    "transposed_factor": (0.17, 0),  # in addition, for each element of one that lies transposed
    # jaxrnn's kernels
    "call": (2200, 25000),
    "group": (140, 0),  # rows with weights of their own
    "own_step": (41, 77),  # for each round of products or reductions
    "own_wave": (0, 1200),  # of the pointwise kernel's threads, whatever their steps
    "own_dispatch": (1.5, 6.7),  # of one operation in one step
    "own_row": (1.2, 0),  # for each array that a row reads or writes in a step
    "own_short_row": (0.086, 0),  # in addition, if the row is short
    "own_short_curve": (0.16, 0),  # in addition to a curve's, in such a row
    "own_byte": (0.014, 0),  # in addition to the memory's rate
    "own_far_byte": (0.032, 0),  # and further, in a sequence that is not near
    "own_jump": (2.3, 0),  # to the next step of a sequence, past the rows of other tasks
    # Likewise, if each thread has several tasks of a group. It is five times the fitted rate, since
    # thousands of short rows gain least beside their estimate, and lose on a busy machine.
    "own_far_jump": (100, 0),
    "own_shared_line": (34, 0),  # a step in which two threads write to one cache line
    "own_reduction": (7.8, 0),  # for each row
    "own_cheap": (0.04, 0.000038),
    "own_quotient": (0.21, 0.0002),
    "own_curve": (0.3, 0.00044),
    "own_libm": (4.4, 0.0013),
    "own_multiply_add": (0.0053, 0),
    "own_weight_byte": (0.0052, 0),  # read at every step
    "own_far_weight_byte": (0.0079, 0),  # from the shared cache
    "own_packed_byte": (0.12, 0),
    "tensor_microsecond": (0, 1100),  # of the planner's estimate for the tensor-core kernels
    "resident_clock": (0, 1),  # and of that for the portable kernel with its weights on chip
    "row_cycle": (0, 1.1),  # of the printer's estimate for a row kernel
    "wasted_sector": (0, 0.012),  # that such a kernel moves, since its rows are interleaved
    "general_step": (0, 1600),  # of the portable kernel that gives a block to each row
    "general_byte": (0, 0.041),  # of the weights, all of which that block reads at every step
    # float32 values that float16 cannot hold, on a GPU
    "backup_microsecond": (0, 1100),  # of the planner's estimate for the tensor cores' backup
    "redone_multiply_add": (0, 0.00004),  # of a product around the loop
    "windows": (0, 80000),  # the host waits for the last window, and has launched nothing ahead
    "window": (0, 25000),  # each after the first
    "window_launch": (0, 8000),  # in addition, for each of its waves
    "turn_to_scan": (0, 120000),  # after a window that has handed rows over
}

# On a GPU, the rates that differ for the scan of a named layer beside its kernel. That choice is
# close only for large arrays or a few steps, and the backward pass counts as much as the forward.
LAYER_RATES = {
    "step": 25000,  # of the loop, which holds `SCAN_UNROLL` of the layer's steps
    "product_start": 820,
    "near_byte": 0.00021,
    "far_byte": 0.00035,
    "factor_byte": 0,
    "multiply_add": 0.000009,  # but true float32 and float64 keep their rate
}
