#include "gpu/compile/compiler.h"

#include <locale.h>

#include <filesystem>
#include <fstream>
#include <mutex>
#include <sstream>

#include "gpu/compile/cache.h"
#include "gpu/compile/driver.h"
#include "gpu/compile/library.h"
#include "gpu/compile/memo.h"

namespace jaxrnn::gpu {

namespace fs = std::filesystem;

namespace {

constexpr char kIfItPersists[] =
    ". If the newest compiler fails too, this is a bug in jaxrnn: pass implementation=\"xla\", and "
    "report it";

// The first line of a log that reports an error. The rest can be pages of template arguments.
std::string first_error(const std::string& log) {
  constexpr size_t kLongest = 240;
  const size_t word = log.find("error");
  const size_t start = word == log.npos ? 0 : log.rfind('\n', word) + 1;
  const std::string line = log.substr(start, log.find('\n', start) - start);
  return line.size() > kLongest ? line.substr(0, kLongest) + "..." : line;
}

}  // namespace

Failure Compiler::find(const std::vector<std::string>& libraries, const std::string& advice,
                       const Compiler*& compiler) {
  static auto& opened = *new Memo<std::vector<std::string>, Compiler>;
  return opened.get(libraries, compiler, [&](Compiler& made) -> Failure {
    made.advice_ = advice;
    std::string reasons;
    for (const std::string& name : libraries) {
      const Failure failure = made.open(name);
      if (!failure) return {};
      reasons += (reasons.empty() ? "" : "; ") + *failure;
    }
    return std::string(driver::dialect().name) + " was not found (" + reasons + "). " + advice;
  });
}

Failure Compiler::open(const std::string& name) {
  const driver::Dialect& dialect = driver::dialect();
  const std::string prefix = dialect.prefix;
  Library library(name);
#define JAXRNN_BIND(function, ...) library.require(function, prefix + #function);
  JAXRNN_COMPILER_FUNCTIONS(JAXRNN_BIND)
  JAXRNN_BIND(GetErrorString, int)
  library.require(GetCodeSize, prefix + "Get" + dialect.code + "Size");
  library.require(GetCode, prefix + "Get" + dialect.code);
  if (library.failure) return library.failure;

  int major = 0, minor = 0;
  Version(&major, &minor);
  const std::string version = std::to_string(major) + "." + std::to_string(minor);
  Dl_info info;
  const fs::path path = dladdr(reinterpret_cast<void*>(Version), &info) ? info.dli_fname : name;
  if (dialect.knows_version) {
    // The size tells apart the releases of one version.
    std::error_code ignored;
    title = dialect.name + (" " + version) + " at " + path.string();
    identity = dialect.name + (" " + version) + " " + std::to_string(fs::file_size(path, ignored));
  } else {
    std::ostringstream contents;
    contents << std::ifstream(path, std::ios::binary).rdbuf();
    title = dialect.name + (" at " + path.string());
    identity = dialect.name + (" " + digest(contents.str()));
  }
  options_ = driver::compiler_options(major, minor);
  for (const char* option : options_) identity += std::string(" ") + option;
  // NVRTC asks for its builtins by name, and pip's copy is on no search path. Without them it has
  // another identity, so that no cached kernel can hide the fault.
  if (dialect.builtins) {
    const std::string builtins = dialect.builtins + version;
    if (Library(path.parent_path() / builtins).failure && Library(builtins).failure) {
      identity += " without " + builtins;
    }
  }
  return {};
}

Failure Compiler::compile(const std::string& source, const std::string& architecture,
                          const Headers& headers, Compiled& compiled) const {
  std::vector<const char*> names, texts, options = options_;
  for (const auto& [name, text] : headers) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  for (const char* name : {"algorithm", "cstdint", "cstring", "iterator", "type_traits"}) {
    names.push_back(name);
    texts.push_back("#include \"gpu/compile/standard.cuh\"\n");
  }
  const std::string target = "--gpu-architecture=" + architecture;
  options.push_back(target.c_str());

  static std::mutex one_at_a_time;
  std::unique_lock lock(one_at_a_time, std::defer_lock);
  if (!driver::dialect().concurrent) lock.lock();

  // NVRTC 12.1 leaves this thread in the "C" locale, in which Python opens text files as ASCII.
  const locale_t locale = uselocale(nullptr);
  void* program = nullptr;
  const auto fetch = [&](auto get_size, auto get, std::string& text) {
    size_t size = 0;
    const int status = get_size(program, &size);
    text.resize(size);
    return status || !size ? status : get(program, text.data());
  };
  int status = CreateProgram(&program, source.c_str(), "jaxrnn.cu", static_cast<int>(names.size()),
                             texts.data(), names.data());
  if (!status) {
    status = CompileProgram(program, static_cast<int>(options.size()), options.data());
    fetch(GetProgramLogSize, GetProgramLog, compiled.log);
    compiled.log.erase(compiled.log.find_last_not_of(std::string("\0\n .", 4)) + 1);
    if (!status) status = fetch(GetCodeSize, GetCode, compiled.image);
    DestroyProgram(&program);
  }
  uselocale(locale);
  if (!status) return {};
  return title + " cannot compile for " + architecture + " (" +
         (compiled.log.empty() ? GetErrorString(status) : first_error(compiled.log)) + "). " +
         advice_ + (status == kErrorInSource ? kIfItPersists : "");
}

}  // namespace jaxrnn::gpu
