# jaxrnn._cuda and jaxrnn._rocm, which differ in their driver and in the handlers that only CUDA
# has. Their kernels compile at run time, so one build serves every card.

include("${CMAKE_CURRENT_LIST_DIR}/gpu_runtime.cmake")

file(GLOB gpu_handlers CONFIGURE_DEPENDS "${NATIVE}/ffi/gpu_*.cc")
list(FILTER gpu_handlers EXCLUDE REGEX "/gpu_module\\.cc$")
add_library(gpu_handlers OBJECT ${gpu_handlers})
target_link_libraries(gpu_handlers PRIVATE warnings)

function(add_gpu_extension name driver)
  add_extension(${name} gpu_module gpu_handlers decoding gpu_runtime)
  target_sources(${name} PRIVATE "${NATIVE}/gpu/compile/${driver}_driver.cc")
  target_compile_definitions(${name} PRIVATE JAXRNN_MODULE=${name})
endfunction()

add_gpu_extension(_cuda cuda)
add_gpu_extension(_rocm hip)

file(GLOB cuda_handlers CONFIGURE_DEPENDS "${NATIVE}/ffi/cuda_*.cc")
target_sources(_cuda PRIVATE ${cuda_handlers})
