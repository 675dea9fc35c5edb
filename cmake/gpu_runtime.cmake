# The host code that compiles and launches GPU kernels, less the vendor's driver: `gpu_runtime`.
# It needs a Python interpreter, and neither XLA nor anything of CUDA or HIP.

find_package(Threads REQUIRED)

file(GLOB_RECURSE headers CONFIGURE_DEPENDS "${NATIVE}/*.h" "${NATIVE}/*.cuh")
set(embed "${CMAKE_CURRENT_LIST_DIR}/embed_headers.py")
set(embedded "${PROJECT_BINARY_DIR}/embedded_headers.cc")
# The list is a dependency too, so that a deleted header leaves the module.
file(CONFIGURE OUTPUT "${embedded}.list" CONTENT "${headers}")
add_custom_command(OUTPUT "${embedded}" DEPENDS "${embed}" "${embedded}.list" ${headers}
                   COMMAND "${Python_EXECUTABLE}" "${embed}" "${NATIVE}" "${embedded}" VERBATIM)

file(GLOB_RECURSE gpu_sources CONFIGURE_DEPENDS "${NATIVE}/gpu/*.cc")
list(FILTER gpu_sources EXCLUDE REGEX "_driver\\.cc$")
add_library(gpu_runtime STATIC ${gpu_sources} "${embedded}")
target_link_libraries(gpu_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE plan warnings)
