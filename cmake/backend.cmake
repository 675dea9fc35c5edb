# Turns the user's JAXRNN_GPU and JAXRNN_GPU_ARCHS (environment variables, or -D) into
#   JAXRNN_BACKEND       cuda, rocm or none
#   JAXRNN_ARCHS         a list, such as 80;90 or gfx90a;gfx1030
#   JAXRNN_GPU_COMPILER  the path of nvcc, or of HIPCXX or else hipcc
# and, for cuda, enables the language. choose_gpu.py makes the decisions.

foreach(setting JAXRNN_GPU JAXRNN_GPU_ARCHS)
  if(DEFINED ${setting})
    set(ENV{${setting}} "${${setting}}")
  elseif(DEFINED ENV{${setting}} AND NOT SKBUILD)
    set(${setting} "$ENV{${setting}}" CACHE STRING "Kept for when the build tool reconfigures")
  endif()
endforeach()
if(CMAKE_CUDA_COMPILER)
  set(ENV{CUDACXX} "${CMAKE_CUDA_COMPILER}")
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -B "${CMAKE_CURRENT_LIST_DIR}/choose_gpu.py" cmake
                OUTPUT_VARIABLE choice ERROR_VARIABLE problem RESULT_VARIABLE failed
                OUTPUT_STRIP_TRAILING_WHITESPACE)
if(failed)
  message(FATAL_ERROR "${problem}")
endif()
string(REPLACE "|" ";" choice "${choice}")
list(POP_FRONT choice JAXRNN_BACKEND JAXRNN_ARCHS JAXRNN_GPU_COMPILER cuda_libraries)
message(STATUS "jaxrnn GPU back end: ${JAXRNN_BACKEND} ${JAXRNN_ARCHS} ${JAXRNN_GPU_COMPILER}")
string(REPLACE "," ";" JAXRNN_ARCHS "${JAXRNN_ARCHS}")

if(JAXRNN_BACKEND STREQUAL "cuda")
  set(CMAKE_CUDA_COMPILER "${JAXRNN_GPU_COMPILER}" CACHE FILEPATH "CUDA compiler")
  if(cuda_libraries)
    # The wheels keep the runtime in lib/, and their nvcc looks in lib64/.
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} \"-L${cuda_libraries}\"")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${JAXRNN_ARCHS})
  set(CMAKE_CUDA_STANDARD ${CMAKE_CXX_STANDARD})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so that the module imports without a driver
  enable_language(CUDA)
endif()
