# The recurrence's checks for a real GPU, without Python or XLA. See run.sh.
cmake_minimum_required(VERSION 3.20)
project(gpu_checks LANGUAGES CXX CUDA)

include(sources.cmake)
set(CMAKE_CUDA_STANDARD 17)

include_directories("${NATIVE}")
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

add_executable(check_portable ${portable_kernels} ${portable_host})
add_executable(check_tensor ${tensor_kernels} ${tensor_host})
