# What every extension module shares, and the planner's module.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
find_package(nanobind CONFIG REQUIRED)
if(NOT XLA_FFI_INCLUDE)
  ask_python(XLA_FFI_INCLUDE "import jaxlib; print(jaxlib.__path__[0] + '/include')")
endif()

set(NATIVE "${PROJECT_SOURCE_DIR}/native")
include_directories("${NATIVE}")
include_directories(SYSTEM "${XLA_FFI_INCLUDE}")

add_library(warnings INTERFACE)
target_compile_options(warnings INTERFACE -Wall -Wextra $<$<BOOL:${JAXRNN_WERROR}>:-Werror>)

file(GLOB plan_sources CONFIGURE_DEPENDS "${NATIVE}/plan/*.cc" "${NATIVE}/program/*.cc")
add_library(plan STATIC ${plan_sources})
target_link_libraries(plan PRIVATE warnings)

# ffi/<kind>_*.cc belongs to one module. The rest of ffi/ serves them all.
file(GLOB ffi_sources CONFIGURE_DEPENDS "${NATIVE}/ffi/*.cc")
list(FILTER ffi_sources EXCLUDE REGEX "/(cpu|cuda|gpu|plan)_[^/]*$")
add_library(decoding STATIC ${ffi_sources})
target_link_libraries(decoding PRIVATE warnings)

function(add_extension name prefix)
  file(GLOB handlers CONFIGURE_DEPENDS "${NATIVE}/ffi/${prefix}*.cc")
  nanobind_add_module(${name} STABLE_ABI NB_SUPPRESS_WARNINGS ${handlers})
  target_link_libraries(${name} PRIVATE ${ARGN} plan warnings)
  install(TARGETS ${name} LIBRARY DESTINATION jaxrnn)
endfunction()

add_extension(_plan plan)
