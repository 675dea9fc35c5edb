# The GPU kernels and their checks, for the emulated GPU. See run.sh.
cmake_minimum_required(VERSION 3.20)
project(emulated LANGUAGES CXX)

include(../gpu/sources.cmake)

# Our ptx.cuh must be found before the real one. The headers of the 16-bit types have nothing to add.
include_directories(. cuda "${NATIVE}" "${PROJECT_BINARY_DIR}/empty")
foreach(header cuda_bf16.h cuda_fp16.h hip/hip_bfloat16.h hip/hip_fp16.h)
  file(CONFIGURE OUTPUT "empty/${header}" CONTENT "")
endforeach()

add_compile_options(-fno-strict-aliasing -Wall -Wextra -Werror -Wno-unknown-pragmas -Wno-sign-compare
                    -Wno-class-memaccess -Wno-unused-but-set-variable -Wno-unused-variable)
add_link_options(-fsanitize=address,undefined)

add_library(machine STATIC machine.cc cuda/async.cc cuda/tensor_cores.cc)
target_compile_options(machine PRIVATE -O2)

# Only the kernels are under the sanitizers, and not their stacks, which are the machine's.
set(sanitized -Og -g1 -fsanitize=address -fno-sanitize-recover=all --param=asan-stack=0)

function(add_check name runtime)
  cmake_parse_arguments(PARSE_ARGV 2 "" "" "" "KERNELS;HOST;DEFINE;OPTIONS")
  add_executable(${name} ${_KERNELS} ${_HOST})
  set_source_files_properties(${_KERNELS} PROPERTIES LANGUAGE CXX
                              COMPILE_OPTIONS "${sanitized};${_OPTIONS}")
  target_compile_options(${name} PRIVATE -O2 -include ${runtime})
  target_compile_definitions(${name} PRIVATE ${_DEFINE})
  target_link_libraries(${name} PRIVATE machine)
endfunction()

set(hip hip/hip_runtime.h OPTIONS -fsanitize=undefined DEFINE JAXRNN_ROCM __HIPCC__)
file(GLOB expand_sources "${NATIVE}/gpu/expand/*.cu")
add_check(check_portable ${hip} KERNELS ${portable_kernels} HOST ${portable_host})
add_check(check_expand ${hip} KERNELS check_expand.cc ${expand_sources} "${NATIVE}/cpu/expand.cc")

# All of UBSan would double the time to compile these.
set(cuda cuda_runtime.h KERNELS ${tensor_kernels} HOST ${tensor_host}
         OPTIONS -fsanitize=bounds,shift,signed-integer-overflow,integer-divide-by-zero
                 --param=asan-instrumentation-with-call-threshold=0 -fno-extern-tls-init
         DEFINE __CUDACC__)
# Hopper gives each role its own warps. sm_100 does not, and has every kernel that other cards have.
add_check(check_tensor_90 ${cuda} __CUDA_ARCH__=900 __CUDA_ARCH_FEAT_SM90_ALL)
add_check(check_tensor_100 ${cuda} __CUDA_ARCH__=1000)
