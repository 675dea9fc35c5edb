#include "ffi/recurrence.h"

#include <string>

namespace jaxrnn {
namespace {

enum Presence { kRequired, kOptional };

// Hands out a call's buffers in order, and remembers the first that is not what the kernels need.
class Decoder {
 public:
  Decoder(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attrs, bool backward)
      : args_(args), rets_(rets) {
    const auto gates = args.get<ffi::AnyBuffer>(0);
    const auto name = attrs.get<std::string_view>("cell");
    const auto cell = name ? find_cell(*name) : std::nullopt;
    if (!cell || !gates || gates->dimensions().size() != 5) {
      failure_ = "the call needs a known cell and gates of rank 5";
      return;
    }
    const auto dims = gates->dimensions();
    const bool time_major = attribute<bool>(attrs, "time_major");
    real = gates->element_type();
    acc = real == ffi::F64 ? ffi::F64 : ffi::F32;
    p = {*cell,
         dtype_of(real),
         backward,
         attribute<bool>(attrs, "exact"),
         dims[0] * dims[3],
         dims[time_major ? 2 : 1],
         dims[time_major ? 1 : 2],
         dims[4] / cell->gates,
         static_cast<int>(dims[3]),
         time_major,
         attribute<bool>(attrs, "reverse"),
         attribute<double>(attrs, "clip")};
    sets = dims[0];
    positions = p.groups * p.batch * p.steps;
    sequence = positions * p.hidden;
    state = p.groups * p.batch * p.hidden;
  }

  const void* operand(const char* name, ffi::DataType type, int64_t count,
                      Presence presence = kRequired) {
    const auto buffer = args_.get<ffi::AnyBuffer>(next_arg_++);
    return checked(buffer ? &*buffer : nullptr, name, type, count, presence);
  }

  void* result(const char* name, ffi::DataType type, int64_t count, Presence presence = kRequired) {
    auto buffer = rets_.get<ffi::AnyBuffer>(next_ret_++);
    return checked(buffer ? &**buffer : nullptr, name, type, count, presence);
  }

  void weights(SharedArrays& a) {
    a.recurrent = operand("recurrent", real, p.groups * p.hidden * p.cell.gates * p.hidden);
    a.vectors = operand("vectors", acc, p.groups * p.cell.vectors * p.hidden);
  }

  void masks(SharedArrays& a) {
    a.lengths =
        static_cast<const int32_t*>(operand("lengths", ffi::S32, sets * p.batch, kOptional));
    a.resets = static_cast<const uint8_t*>(operand("resets", ffi::PRED, positions, kOptional));
  }

  // Takes the last result, the workspace, which may be larger than this call needs.
  template <class Arrays>
  ffi::ErrorOr<Call<Arrays>> finish(Arrays a, WorkspaceRule rule) {
    auto buffer = rets_.get<ffi::AnyBuffer>(next_ret_);
    if (!failure_ &&
        (!buffer || static_cast<int64_t>((*buffer)->size_bytes()) < rule(p).bytes(p))) {
      failure_ = "the workspace needs " + std::to_string(rule(p).bytes(p)) + " bytes";
    }
    if (failure_) {
      return ffi::Unexpected(ffi::Error::InvalidArgument(
          "jaxrnn: " + *failure_ +
          ". If this program was exported by another version of jaxrnn, export it again."));
    }
    a.workspace = (*buffer)->untyped_data();
    return Call<Arrays>{p, a};
  }

  Problem p{};
  ffi::DataType real = ffi::F32, acc = ffi::F32;
  int64_t sets = 0, positions = 0;
  int64_t sequence = 0, state = 0;  // elements in an H-wide sequence, and in a state

 private:
  template <class T>
  T attribute(const ffi::Dictionary& attrs, const char* name) {
    const auto value = attrs.get<T>(name);
    if (!value) failure_ = std::string("the attribute ") + name + " is missing";
    return value ? *value : T{};
  }

  Dtype dtype_of(ffi::DataType type) {
    if (type == ffi::F16) return Dtype::kFloat16;
    if (type == ffi::BF16) return Dtype::kBfloat16;
    if (type == ffi::F64) return Dtype::kFloat64;
    if (type != ffi::F32) failure_ = "the gates must be float16, bfloat16, float32 or float64";
    return Dtype::kFloat32;
  }

  void* checked(const ffi::AnyBuffer* buffer, const char* name, ffi::DataType type, int64_t count,
                Presence presence) {
    const int64_t given = buffer ? static_cast<int64_t>(buffer->element_count()) : -1;
    if (given == 0 && (count == 0 || presence == kOptional)) return nullptr;
    if (given == count && buffer->element_type() == type) return buffer->untyped_data();
    if (!failure_) {
      failure_ = std::string(name) + " has " + std::to_string(given) + " elements, but needs " +
                 std::to_string(count) + " of XLA type " + std::to_string(static_cast<int>(type));
    }
    return nullptr;
  }

  ffi::RemainingArgs args_;
  ffi::RemainingRets rets_;
  size_t next_arg_ = 0, next_ret_ = 0;
  Failure failure_;
};

}  // namespace

ffi::ErrorOr<Call<ForwardArrays>> decode_forward(ffi::RemainingArgs args, ffi::RemainingRets rets,
                                                 ffi::Dictionary attrs, WorkspaceRule workspace) {
  Decoder d(args, rets, attrs, false);
  const CellInfo& cell = d.p.cell;
  ForwardArrays a{};
  a.gates = d.operand("gates", d.real, d.sequence * cell.gates);
  d.weights(a);
  a.h0 = d.operand("h0", d.acc, d.state, kOptional);
  a.c0 = d.operand("c0", d.acc, cell.has_c ? d.state : 0, kOptional);
  d.masks(a);
  a.y = d.result("y", d.real, d.sequence);
  a.h = d.result("h", d.acc, d.state);
  a.c = d.result("c", d.acc, cell.has_c ? d.state : 0);
  a.saved = d.result("saved", d.real, d.sequence * cell.gates, kOptional);
  a.extra = d.result("extra", d.acc, a.saved && cell.has_extra ? d.sequence : 0);
  a.h_seen = d.result("h_seen", d.real, a.saved ? d.sequence : 0);
  return d.finish(a, workspace);
}

ffi::ErrorOr<Call<BackwardArrays>> decode_backward(ffi::RemainingArgs args, ffi::RemainingRets rets,
                                                   ffi::Dictionary attrs, WorkspaceRule workspace) {
  Decoder d(args, rets, attrs, true);
  const CellInfo& cell = d.p.cell;
  BackwardArrays a{};
  a.saved = d.operand("saved", d.real, d.sequence * cell.gates);
  a.extra = d.operand("extra", d.acc, cell.has_extra ? d.sequence : 0);
  a.h_seen = d.operand("h_seen", d.real, d.sequence);
  d.weights(a);
  d.masks(a);
  a.dy = d.operand("dy", d.real, d.sequence, kOptional);
  a.dh = d.operand("dh", d.acc, d.state, kOptional);
  a.dc = d.operand("dc", d.acc, cell.has_c ? d.state : 0, kOptional);
  a.d_gates = d.result("d_gates", d.real, d.sequence * cell.gates);
  a.d_product = d.result("d_product", d.real, cell.split_gradient ? d.sequence * cell.gates : 0);
  a.d_vectors = d.result("d_vectors", d.acc, d.state * cell.vectors);
  a.dh0 = d.result("dh0", d.acc, d.state);
  a.dc0 = d.result("dc0", d.acc, cell.has_c ? d.state : 0);
  return d.finish(a, workspace);
}

}  // namespace jaxrnn
