# jaxrnn._cuda or jaxrnn._rocm

if(JAXRNN_BACKEND STREQUAL "none")
  return()
endif()

file(GLOB gpu_sources CONFIGURE_DEPENDS "${NATIVE}/gpu/*.cu" "${NATIVE}/gpu/portable/*.cu" "${NATIVE}/gpu/expand/*.cu")
include("${CMAKE_CURRENT_LIST_DIR}/portable.cmake")
add_extension(_${JAXRNN_BACKEND} gpu decoding)
target_compile_definitions(_${JAXRNN_BACKEND} PRIVATE JAXRNN_MODULE=_${JAXRNN_BACKEND})
include("${CMAKE_CURRENT_LIST_DIR}/${JAXRNN_BACKEND}.cmake")
