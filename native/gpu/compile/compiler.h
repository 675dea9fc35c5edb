// NVRTC or hipRTC, whose functions differ only in their names.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "program/failure.h"

// Each name follows the vendor's prefix. Those that fetch the machine code are like the log's.
#define JAXRNN_COMPILER_FUNCTIONS(F)                                                              \
  F(Version, int*, int*)                                                                          \
  F(CreateProgram, void**, const char*, const char*, int, const char* const*, const char* const*) \
  F(CompileProgram, void*, int, const char* const*)                                               \
  F(GetProgramLogSize, void*, size_t*)                                                            \
  F(GetProgramLog, void*, char*)                                                                  \
  F(DestroyProgram, void**)

namespace jaxrnn::gpu {

constexpr int kErrorInSource = 6;  // the status of both compilers

using Headers = std::map<std::string, std::string>;  // by the name that includes them

// The kernels' headers. cmake/embed_headers.py writes this function.
Headers embedded_headers();

struct Compiled {
  std::string image;  // machine code, which unlike PTX loads on a driver older than the compiler
  std::string log;
};

class Compiler {
 public:
  // The first of these libraries that opens. `advice` ends the message of a missing or unfit one.
  static Failure find(const std::vector<std::string>& libraries, const std::string& advice,
                      const Compiler*& compiler);

  Failure compile(const std::string& source, const std::string& architecture,
                  const Headers& headers, Compiled& compiled) const;

  std::string title;     // its name, version and path
  std::string identity;  // all of it that shapes its output, and no path

 private:
  Failure open(const std::string& name);

#define JAXRNN_MEMBER(name, ...) int (*name)(__VA_ARGS__);
  JAXRNN_COMPILER_FUNCTIONS(JAXRNN_MEMBER)
#undef JAXRNN_MEMBER
  int (*GetCodeSize)(void*, size_t*);
  int (*GetCode)(void*, char*);
  const char* (*GetErrorString)(int);
  std::vector<const char*> options_;
  std::string advice_;
};

}  // namespace jaxrnn::gpu
