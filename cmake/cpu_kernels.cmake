# The CPU recurrence's kernels, once for each instruction set. They need neither Python nor XLA.

include(CheckCXXSymbolExists)

add_library(cpu_kernels STATIC)

# native/cpu/instruction_sets.cc checks the host for the features that these flags allow.
function(add_instruction_set name)
  add_library(cpu_${name} OBJECT "${NATIVE}/cpu/kernels/table.cc")
  target_compile_definitions(cpu_${name} PRIVATE JAXRNN_ISA=${name})
  target_compile_options(cpu_${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  # On ARM, GCC's first scheduling pass would push a tile's sums out of their registers.
  target_compile_options(cpu_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_link_libraries(cpu_${name} PRIVATE warnings)
  target_link_libraries(cpu_kernels PRIVATE cpu_${name})
endfunction()

add_instruction_set(baseline)
check_cxx_symbol_exists(__x86_64__ "" JAXRNN_X86_64)
if(JAXRNN_X86_64)
  # Without the tuning, GCC 10 splits each unaligned load in two.
  add_instruction_set(avx2 -mavx2 -mfma -mtune=skylake)
  add_instruction_set(avx512 -mavx512f -mfma)
endif()
