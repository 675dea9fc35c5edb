// Kernels that are compiled from source text when they are first needed, and their launches.
//
// A source text may include any header of native/gpu that ends in .cuh, and what those include.
#pragma once

#include <cstdint>
#include <string>

#include "program/failure.h"

namespace jaxrnn::gpu {

using Stream = void*;

struct Geometry {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;  // dynamic
  int cluster = 1;       // blocks to a cluster; 1: none
  bool cooperative = false;
};

// The kernels of one source text, loaded on one device. It is never unloaded.
class Module;

// Starts compiling in the background, for that device's architecture. Returns at once.
void prefetch_module(int ordinal, const std::string& source);

// Compiles, or reads the cache, and loads on that device. Memoised.
Failure load_module(int ordinal, const std::string& source, const Module*& module);

// `name` is an extern "C" __global__ function with one parameter, a struct. Lifts the limits on
// shared memory and on the cluster's size as needed.
Failure launch_kernel(const Module&, const char* name, const Geometry&, Stream,
                      const void* argument);

Failure clear_memory(void* memory, int64_t bytes, Stream);

}  // namespace jaxrnn::gpu
