cmake_minimum_required(VERSION 3.26)
project(jaxrnn LANGUAGES CXX)

option(JAXRNN_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/modules.cmake)
include(cmake/cpu.cmake)
include(cmake/gpu.cmake)
