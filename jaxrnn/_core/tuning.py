"""Every measured number on which a choice depends. None changes a result beyond its rounding.

They were measured on an H100 or an H200, and on an AMD EPYC with AVX-512.
"""

# The products around the time loop. A *position* is one step of one batch row, *features* are the
# rows of W or R, and *columns* are those of the gates, in all directions.

# float32 as float16, on CUDA. Below these, converting costs more than the product gains.
HALF_POSITIONS = 512
HALF_FEATURES = 256
HALF_MULTIPLICATIONS = 10**9
HALF_COLUMNS = 1024  # of x·W
HALF_GRADIENT_COLUMNS = 1536
HALF_COPY_BYTES = 32 * 2**20  # a float16 copy of up to this size adds little to the peak memory
HALF_LARGE_COPY_FEATURES = 512  # a narrower layer gains too little for a larger copy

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
