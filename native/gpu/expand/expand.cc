#include "gpu/expand/expand.h"

#include <algorithm>

#include "gpu/alignment.h"
#include "gpu/expand/calls.h"

namespace jaxrnn::gpu {
namespace {

constexpr int kTileWords = 8 * kExpandThreads, kTileRows = 4 * kExpandThreads;
constexpr const char* kRealTypes[] = {"Half", "Bfloat16", "float", "double"};  // by Dtype

// Kernels stride over the work of any blocks beyond these. HIP counts a grid's threads in 32 bits.
int64_t limit_blocks(int64_t blocks) { return std::min<int64_t>(blocks, 1 << 21); }

// The most bytes, up to 16, in which every row of the input and the output can be moved.
int widest_access(const Expansion& e) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(e.input) |
                         reinterpret_cast<uintptr_t>(e.output) | e.row_bytes | 16;
  return static_cast<int>(bits & (~bits + 1));
}

// Fills `e.starts` and the notes.
Failure launch_find_starts(const Module& module, const Expansion& e, Stream stream) {
  if (Failure failure = check_workspace(e.starts)) return failure;
  if (Failure failure = check_workspace(e.scratch)) return failure;
  const int64_t sequences = std::max<int64_t>(e.sequences, 1);
  const int64_t size = round_up(ceil_div(sequences, kScanChunks), kScanPiece);
  const ScanCall call{e, {ceil_div(sequences, size), size}};
  const Geometry geometry{limit_blocks(e.groups * call.chunks.count), kScanThreads,
                          2 * kScanThreads * sizeof(int64_t)};
  if (call.chunks.count > 1) {
    if (Failure failure = launch_kernel(module, "sum_chunks", geometry, stream, &call))
      return failure;
  }
  return launch_kernel(module, "scan_chunks", geometry, stream, &call);
}

}  // namespace

std::string expand_source(Dtype dtype, bool gradient) {
  if (!gradient) return "#include \"gpu/expand/copy.cuh\"\n";
  return std::string("#define JAXRNN_REAL ") + kRealTypes[static_cast<int>(dtype)] +
         "\n#include \"gpu/expand/gradient.cuh\"\n";
}

std::map<std::string, std::string> expand_sources() {
  std::map<std::string, std::string> sources{{"sequence_expand", expand_source({}, false)}};
  for (size_t i = 0; i < std::size(kRealTypes); ++i) {
    sources[std::string("sum_copies ") + kRealTypes[i]] = expand_source(Dtype(i), true);
  }
  return sources;
}

Failure launch_expand(const Module& module, const Expansion& e, Stream stream) {
  if (Failure failure = launch_find_starts(module, e, stream)) return failure;
  const int word = widest_access(e);
  Tiling t;
  t.width = e.row_bytes / word;
  t.columns = static_cast<int>(std::min<int64_t>(t.width, kTileWords));
  t.rows = std::min(kTileWords / t.columns, kTileRows);
  t.down = ceil_div(e.total, t.rows);
  t.across = ceil_div(t.width, t.columns);
  t.window = 32;
  while (t.window < 2 * t.rows && t.window < kTileRows) t.window *= 2;
  const int shared_bytes = (1 + t.rows) * sizeof(int64_t) + t.window * sizeof(int);
  const Geometry geometry{limit_blocks(e.groups * e.planes * t.down * t.across), kExpandThreads,
                          shared_bytes};
  const CopyCall call{e, t};
  return launch_kernel(module, ("copy_rows_" + std::to_string(word)).c_str(), geometry, stream,
                       &call);
}

Failure launch_sum_copies(const Module& module, const Expansion& e, Stream stream) {
  if (Failure failure = launch_find_starts(module, e, stream)) return failure;
  const bool wide = widest_access(e) == 16;
  const auto launch = [&](const char* name, int64_t rows, int level) {
    const int64_t packs =
        e.groups * e.planes * rows * (e.row_bytes / (wide ? 16 : size_of(e.dtype)));
    const SumCall call{e, level};
    return launch_kernel(module, name,
                         {limit_blocks(ceil_div(packs, kExpandThreads)), kExpandThreads}, stream,
                         &call);
  };
  int level = 1;
  for (int64_t rows = e.total / kFold; rows > 0; rows /= kFold, ++level) {
    if (Failure failure = launch(wide ? "fold_wide" : "fold_narrow", rows, level)) return failure;
  }
  return launch(wide ? "sum_remainders_wide" : "sum_remainders_narrow", e.rows, 0);
}

}  // namespace jaxrnn::gpu
