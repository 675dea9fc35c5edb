#include "gpu/compile/cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>

namespace jaxrnn::gpu {
namespace {

constexpr size_t kDigits = 16;

std::string path_of(const std::string& folder, const std::string& key) {
  return folder + "/" + digest(key) + ".kernel";
}

}  // namespace

std::string digest(std::string_view text) {
  char digits[kDigits + 1];
  std::snprintf(digits, sizeof digits, "%016zx", std::hash<std::string_view>()(text));
  return digits;
}

std::optional<std::string> read_entry(const std::string& folder, const std::string& key) {
  std::ostringstream stream;
  stream << std::ifstream(path_of(folder, key), std::ios::binary).rdbuf();
  const std::string file = stream.str(), head = key + '\0';
  if (file.size() <= kDigits + head.size() || file.compare(kDigits, head.size(), head) ||
      file.compare(0, kDigits, digest(std::string_view(file).substr(kDigits)))) {
    return {};
  }
  return file.substr(kDigits + head.size());
}

Failure write_entry(const std::string& folder, const std::string& key, const std::string& image) {
  std::filesystem::path level;
  for (const auto& name : std::filesystem::path(folder)) mkdir((level /= name).c_str(), 0700);

  const std::string path = path_of(folder, key), body = key + '\0' + image;
  std::string partial = path + ".XXXXXX";
  const int descriptor = mkstemp(partial.data());
  if (descriptor < 0) return std::generic_category().message(errno);
  close(descriptor);
  std::ofstream file(partial, std::ios::binary | std::ios::in);  // `in`: never create it anew
  file << digest(body) << body;
  file.close();
  if (file && std::rename(partial.c_str(), path.c_str()) == 0) return {};
  const int error = errno;
  unlink(partial.c_str());
  return std::generic_category().message(error);
}

}  // namespace jaxrnn::gpu
