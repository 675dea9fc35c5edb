# The kernels' checks for a real GPU, without XLA. See run.sh.
cmake_minimum_required(VERSION 3.20)
project(gpu_checks LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
include(../common.cmake)
include(../../../cmake/gpu_runtime.cmake)

add_executable(check_gpu ${gpu_checks} cuda_card.cc "${NATIVE}/gpu/compile/cuda_driver.cc")
target_link_libraries(check_gpu PRIVATE gpu_runtime cases)
