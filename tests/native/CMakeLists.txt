# The CPU kernels and their checks, without XLA. See run.sh.
cmake_minimum_required(VERSION 3.20)
project(check_kernels LANGUAGES CXX)

include(common.cmake)
include(../../cmake/cpu_kernels.cmake)

file(GLOB sources CONFIGURE_DEPENDS cpu/*.cc program/*.cc "${NATIVE}/cpu/*.cc")
add_executable(check_kernels main.cc ${sources})
find_package(Threads REQUIRED)
target_link_libraries(check_kernels PRIVATE cpu_kernels cases Threads::Threads)
