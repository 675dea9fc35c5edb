# The kernels' checks for the emulated GPU. See run.sh.
cmake_minimum_required(VERSION 3.20)
project(emulated LANGUAGES CXX)

include(../common.cmake)

add_library(machine OBJECT machine.cc async.cc tensor_cores.cc matrix_cores.cc)
target_compile_options(machine PRIVATE -O2 -fno-strict-aliasing)
target_link_libraries(machine PRIVATE warnings)

add_executable(check_gpu ${gpu_checks} card.cc "${NATIVE}/gpu/alignment.cc"
                         "${NATIVE}/gpu/recurrence.cc"
                         "${NATIVE}/gpu/expand/expand.cc" "${NATIVE}/gpu/to_half/to_half.cc")
target_compile_definitions(check_gpu PRIVATE COMPILER="${CMAKE_CXX_COMPILER}"
                                             BUILD_FOLDER="${PROJECT_BINARY_DIR}")
target_link_libraries(check_gpu PRIVATE machine cases ${CMAKE_DL_LIBS})
target_link_options(check_gpu PRIVATE -fsanitize=address,undefined -rdynamic)

# The options with which card.cc compiles a kind of kernel, and a precompiled header. Only the kernels
# are under the sanitizers, and not their stacks, which are the machine's. Our ptx.cuh must be found
# before the real one. Every module has its own `chosen`, so none may share a symbol with another.
function(add_kernel_kind kind)
  set(options -std=c++17 -DJAXRNN_EMULATED "-I${PROJECT_SOURCE_DIR}" "-I${CHECKS}" "-I${NATIVE}"
              -pipe -fPIC -fno-gnu-unique -fvisibility-inlines-hidden -fno-strict-aliasing
              -fno-extern-tls-init -fno-exceptions -Og -g1
              -fsanitize=address -fno-sanitize-recover=all --param=asan-stack=0
              -Wall -Wextra -Werror -Wno-unknown-pragmas -Wno-sign-compare -Wno-class-memaccess
              -Wno-unused-but-set-variable -Wno-unused-variable -Wno-unused-parameter ${ARGN})
  set(header "${PROJECT_BINARY_DIR}/${kind}.h")
  file(CONFIGURE OUTPUT "${header}" CONTENT "#include \"emulated/vendor.h\"\n")
  file(GLOB headers "${PROJECT_SOURCE_DIR}/*.h")
  add_custom_command(OUTPUT "${header}.gch" DEPENDS ${headers} "${kind}.options" VERBATIM
                     COMMAND "${CMAKE_CXX_COMPILER}" ${options} -x c++-header "${header}")
  add_custom_target(${kind}_header ALL DEPENDS "${header}.gch")
  list(JOIN options "' '" quoted)
  file(CONFIGURE OUTPUT "${kind}.options" CONTENT "'${quoted}' -include '${header}'\n")
endfunction()

add_kernel_kind(portable -fsanitize=undefined)
# All of UBSan would double the time to compile these.
add_kernel_kind(tensor
                -fsanitize=alignment,bounds,shift,signed-integer-overflow,integer-divide-by-zero
                --param=asan-instrumentation-with-call-threshold=0)
