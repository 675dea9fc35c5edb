#include "ffi/expand.h"

#include <optional>
#include <string>

namespace jaxrnn {
namespace {

std::optional<Dtype> real_part(ffi::DataType type) {
  if (type == ffi::F16) return Dtype::kFloat16;
  if (type == ffi::BF16) return Dtype::kBfloat16;
  if (type == ffi::F32 || type == ffi::C64) return Dtype::kFloat32;
  if (type == ffi::F64 || type == ffi::C128) return Dtype::kFloat64;
  return {};
}

int64_t bytes(const ffi::AnyBuffer& buffer) { return static_cast<int64_t>(buffer.size_bytes()); }

std::optional<Integers> integers(const ffi::AnyBuffer& buffer, int64_t count) {
  const bool wide = buffer.element_type() == ffi::S64;
  if (!wide && buffer.element_type() != ffi::S32) return {};
  if (static_cast<int64_t>(buffer.element_count()) != count) return {};
  return Integers{buffer.untyped_data(), wide};
}

auto refuse(const std::string& need) {
  return ffi::Unexpected(ffi::Error::InvalidArgument(
      "jaxrnn: sequence_expand needs " + need +
      ". If this program was exported by another version of jaxrnn, export it again."));
}

}  // namespace

ffi::ErrorOr<Expansion> decode_expansion(ffi::RemainingArgs args, ffi::RemainingRets rets,
                                         bool gradient, bool on_gpu) {
  using Buffer = ffi::AnyBuffer;
  auto input = args.get<Buffer>(0), repeats = args.get<Buffer>(1), offsets = args.get<Buffer>(2);
  auto output = rets.get<Buffer>(0), starts = rets.get<Buffer>(1), scratch = rets.get<Buffer>(2);
  if (!input || !repeats || !offsets || !output || !starts || !scratch) {
    return refuse("three operands and three results");
  }
  const auto in = input->dimensions(), out = (*output)->dimensions();
  const ffi::DataType type = input->element_type();
  if (in.size() != 4 || out.size() != 4 || in[0] != out[0] || in[1] != out[1] || in[3] != out[3] ||
      type != (*output)->element_type() || repeats->dimensions().size() != 2) {
    return refuse("an input and an output of rank 4 that differ only in their rows");
  }
  if (gradient && !real_part(type)) return refuse("floating-point cotangents");

  Expansion e{};
  e.groups = in[0];
  e.planes = in[1];
  e.sequences = repeats->dimensions()[1];
  e.rows = gradient ? out[2] : in[2];
  e.total = gradient ? in[2] : out[2];
  e.row_bytes = in[3] * static_cast<int64_t>(ffi::ByteWidth(type));
  e.dtype = real_part(type).value_or(Dtype::kFloat32);
  e.input = input->untyped_data();
  e.output = (*output)->untyped_data();
  e.starts = static_cast<int64_t*>((*starts)->untyped_data());
  e.scratch = (*scratch)->untyped_data();
  if (bytes(**output) == 0) {
    e.groups = 0;  // nothing to do
    return e;
  }

  const int64_t boundaries = e.groups * (e.sequences + 1);
  const bool by_rows = offsets->element_count() == 0 && e.sequences == e.rows;
  const auto counts = integers(*repeats, e.groups * e.sequences);
  const auto cuts = by_rows ? Integers{} : integers(*offsets, boundaries);
  if (!counts || !cuts) return refuse("int32 or int64 repeats and offsets for each sequence");
  e.repeats = *counts;
  e.offsets = *cuts;
  if (bytes(**starts) < 8 * boundaries ||
      (on_gpu && bytes(**scratch) < gpu_scratch_bytes(e, gradient))) {
    return refuse("a larger workspace");
  }
  return e;
}

}  // namespace jaxrnn
