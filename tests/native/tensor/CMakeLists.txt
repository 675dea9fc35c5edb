# check_tensor for a real GPU, without Python or XLA. See run.sh.
cmake_minimum_required(VERSION 3.20)
project(check_tensor LANGUAGES CXX CUDA)

include(sources.cmake)
set(CMAKE_CUDA_STANDARD 17)

add_executable(check_tensor ${tensor_sources} ${host_sources})
target_include_directories(check_tensor PRIVATE "${NATIVE}")
target_include_directories(check_tensor SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(check_tensor PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
