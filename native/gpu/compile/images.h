// Machine code for a source text: from this process, from the cache on disk, or from the compiler.
#pragma once

#include <string>
#include <vector>

#include "gpu/compile/compiler.h"

namespace jaxrnn::gpu {

struct Toolchain {
  std::vector<std::string> libraries;  // where the compiler may be, best first
  std::string advice;                  // on how to get a fit one
  std::string cache;                   // a folder, or empty for none
};

// For every later compilation.
void use_toolchain(const Toolchain& toolchain);

// Reads the cache, or compiles and writes it. A hit has no log. `changed` replaces or adds headers.
Failure build_image(const Toolchain& toolchain, const std::string& source,
                    const std::string& architecture, const Headers& changed, Compiled& compiled,
                    bool& hit);

// `build_image`, once for each process. Waits if another thread is at it.
Failure get_image(const std::string& source, const std::string& architecture,
                  const std::string*& image);

// Has a background thread call `get_image`. There is at most one to a core.
void prefetch_image(const std::string& source, const std::string& architecture);

// Drops the prefetches that have not begun, and waits for the others. A compiler that is still
// running when the process exits would crash in its library's destructors.
void finish_prefetching();

}  // namespace jaxrnn::gpu
