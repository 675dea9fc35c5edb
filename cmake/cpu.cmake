# jaxrnn._cpu

include("${CMAKE_CURRENT_LIST_DIR}/cpu_kernels.cmake")

file(GLOB cpu_sources CONFIGURE_DEPENDS "${NATIVE}/cpu/*.cc")
add_library(cpu_loops STATIC ${cpu_sources})
target_link_libraries(cpu_loops PRIVATE cpu_kernels plan warnings)

add_extension(_cpu cpu decoding cpu_loops)
