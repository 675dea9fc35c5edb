# Compiles `gpu_sources` as HIP for jaxrnn._rocm.
#
# CMake's own HIP language refuses hipcc, and needs a layout that distributions' packages lack. So
# the kernels go through hipcc (or a clang++ named by HIPCXX) here, with any HIPFLAGS, and the
# handlers through the ordinary C++ compiler.

file(REAL_PATH "${JAXRNN_GPU_COMPILER}" compiler)
cmake_path(GET compiler PARENT_PATH bin)
set(prefixes $ENV{HIP_PATH} $ENV{ROCM_PATH} "${bin}/.." "${bin}/../.." "${bin}/../../.." /opt/rocm)
find_path(JAXRNN_HIP_INCLUDE hip/hip_runtime.h HINTS ${prefixes} PATH_SUFFIXES include)
find_library(JAXRNN_HIP_LIBRARY amdhip64 HINTS "${JAXRNN_HIP_INCLUDE}/.." PATH_SUFFIXES lib lib64)
if(NOT JAXRNN_HIP_INCLUDE OR NOT JAXRNN_HIP_LIBRARY)
  message(FATAL_ERROR "jaxrnn: found ${JAXRNN_GPU_COMPILER}, but not HIP's headers and libamdhip64. "
                      "Install HIP's development package, or set ROCM_PATH to where ROCm is.")
endif()

separate_arguments(user_flags UNIX_COMMAND "$ENV{HIPFLAGS}")
list(TRANSFORM JAXRNN_ARCHS PREPEND "--offload-arch=" OUTPUT_VARIABLE hip_flags)
list(APPEND hip_flags -std=c++${CMAKE_CXX_STANDARD} -O3 -fPIC -fvisibility=hidden -Wall -Wextra
     -DJAXRNN_ROCM "-I${NATIVE}" ${user_flags})
if(JAXRNN_WERROR)
  list(APPEND hip_flags -Werror -Wno-unused-command-line-argument)
endif()

file(GLOB_RECURSE headers CONFIGURE_DEPENDS "${NATIVE}/*.h" "${NATIVE}/*.cuh")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/hip")
foreach(source IN LISTS gpu_sources)
  cmake_path(GET source FILENAME name)
  set(object "${PROJECT_BINARY_DIR}/hip/${name}.o")
  # Without HIP_PLATFORM, hipcc hands the file to any nvcc that it finds.
  add_custom_command(OUTPUT "${object}" DEPENDS "${source}" ${headers}
    COMMAND "${CMAKE_COMMAND}" -E env HIP_PLATFORM=amd
            "${JAXRNN_GPU_COMPILER}" ${hip_flags} -x hip -c "${source}" -o "${object}"
    COMMENT "Building HIP object ${name}.o" VERBATIM)
  target_sources(_rocm PRIVATE "${object}")
endforeach()

target_compile_definitions(_rocm PRIVATE JAXRNN_ROCM __HIP_PLATFORM_AMD__)
target_include_directories(_rocm SYSTEM PRIVATE "${JAXRNN_HIP_INCLUDE}")
target_link_libraries(_rocm PRIVATE "${JAXRNN_HIP_LIBRARY}")
# The module loads before JAX's plugin does, so it must find the runtime by itself.
set_target_properties(_rocm PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
