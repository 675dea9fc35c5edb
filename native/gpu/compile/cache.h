// Compiled kernels on disk, which any number of processes may read, write and delete at once.
//
// An entry is a file named by its key's hash. It holds a checksum of the rest, the whole key, and
// the machine code, so a damaged file or a collision is only a miss.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "program/failure.h"

namespace jaxrnn::gpu {

// 16 hexadecimal digits.
std::string digest(std::string_view text);

std::optional<std::string> read_entry(const std::string& folder, const std::string& key);

// Folders that this creates, and the entry, are for this user alone.
Failure write_entry(const std::string& folder, const std::string& key, const std::string& image);

}  // namespace jaxrnn::gpu
