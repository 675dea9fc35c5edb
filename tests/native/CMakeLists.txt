# The CPU kernels and their check, without Python or XLA. See run.sh.
cmake_minimum_required(VERSION 3.18)
project(check_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(NATIVE "${PROJECT_SOURCE_DIR}/../../native")
include_directories("${NATIVE}")
add_library(warnings INTERFACE)
target_compile_options(warnings INTERFACE -Wall -Wextra -Werror)
include(../../cmake/cpu_kernels.cmake)

add_executable(check_kernels main.cc check_matmul.cc check_recurrence.cc
               "${NATIVE}/cpu/instruction_sets.cc" "${NATIVE}/cpu/matmul.cc"
               "${NATIVE}/cpu/recurrence.cc" "${NATIVE}/plan/cpu_plan.cc")
target_link_libraries(check_kernels PRIVATE cpu_kernels warnings)
