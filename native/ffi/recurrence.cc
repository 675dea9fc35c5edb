#include "ffi/recurrence.h"

#include <string>

#include "program/program.h"

namespace jaxrnn {
namespace {

constexpr ffi::DataType kTypes[] = {ffi::F16, ffi::BF16, ffi::F32, ffi::F64};  // by Dtype

// The sizes of a problem that it gives may be kUnknown.
Failure read_attributes(const ffi::Dictionary& attrs, Problem& p) {
  const auto words = attrs.get<ffi::Span<const int64_t>>("program");
  const auto fields = attrs.get<ffi::Span<const int64_t>>("problem");
  if (!words || !fields || fields->size() != 8) return "the call needs a program and a problem";
  const Program* program;
  if (Failure failure = intern_program(words->begin(), words->size(), program)) return failure;
  const auto field = [&](int i) { return (*fields)[i]; };
  if (field(0) < 0 || field(0) >= static_cast<int64_t>(std::size(kTypes)))
    return "the problem has no known type";
  p = {program,           program->cell, static_cast<Dtype>(field(0)),
       program->backward, field(1) != 0, field(2),
       field(3),          field(4),      field(5)};
  p.time_major = field(6), p.reverse = field(7);
  p.ragged = attrs.contains("ragged");
  p.is_window = attrs.contains("window");
  if (attrs.contains("features")) {
    const auto features = attrs.get<int64_t>("features");
    p.features = features ? *features : -1;
  }
  if (p.features < 0 || p.features > INT16_MAX || (p.features && p.cell.products != 1))
    return "the problem's features do not suit its program";
  return {};
}

// Narrows the problem to the times [begin, end) that the attribute "window" holds.
Failure read_window(const ffi::Dictionary& attrs, const Arrays& a, Problem& p) {
  const auto times = attrs.get<ffi::Span<const int64_t>>("window");
  if (!times || times->size() != 2) return "a window needs its first time and its end";
  const int64_t begin = (*times)[0], end = (*times)[1];
  if (begin < 0 || end <= begin || end > p.steps) return "the window is not within the sequences";
  if (p.backward || p.directions != 1 || a.lengths)
    return "only a forward pass in one direction, with no lengths, takes a window";
  p.times_before = begin, p.times_after = p.steps - end, p.steps = end - begin;
  return {};
}

enum Presence { kRequired, kOptional };

// Hands out a call's buffers in order, and remembers the first that is not what the kernels need.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs args, ffi::RemainingRets rets) : args_(args), rets_(rets) {}

  const void* operand(const char* name, ffi::DataType type, int64_t count,
                      Presence presence = kRequired) {
    const auto buffer = args_.get<ffi::AnyBuffer>(next_arg_++);
    return checked(buffer ? &*buffer : nullptr, name, type, count, presence);
  }

  void* result(const char* name, ffi::DataType type, int64_t count) {
    auto buffer = rets_.get<ffi::AnyBuffer>(next_ret_++);
    return checked(buffer ? &**buffer : nullptr, name, type, count, kRequired);
  }

  // It may be larger than this call needs.
  void* workspace(int64_t bytes) {
    auto buffer = rets_.get<ffi::AnyBuffer>(next_ret_++);
    if (buffer && static_cast<int64_t>((*buffer)->size_bytes()) >= bytes)
      return (*buffer)->untyped_data();
    if (!failure) failure = "the workspace needs " + std::to_string(bytes) + " bytes";
    return nullptr;
  }

  // The next operand must be the very buffer of this result.
  void require_alias(const void* result) {
    const auto buffer = args_.get<ffi::AnyBuffer>(next_arg_++);
    if (!failure && !(buffer && buffer->untyped_data() == result))
      failure = "a window must be given the outputs and the workspace of the one before, in place";
  }

  Failure failure;

 private:
  void* checked(const ffi::AnyBuffer* buffer, const char* name, ffi::DataType type, int64_t count,
                Presence presence) {
    const int64_t given = buffer ? static_cast<int64_t>(buffer->element_count()) : -1;
    if (given == 0 && (count == 0 || presence == kOptional)) return nullptr;
    if (given == count && buffer->element_type() == type) return buffer->untyped_data();
    if (!failure) {
      failure = std::string(name) + " has " + std::to_string(given) + " elements, but needs " +
                std::to_string(count) + " of XLA type " + std::to_string(static_cast<int>(type));
    }
    return nullptr;
  }

  ffi::RemainingArgs args_;
  ffi::RemainingRets rets_;
  size_t next_arg_ = 0, next_ret_ = 0;
};

Failure read_call(ffi::RemainingArgs args, ffi::RemainingRets rets, const ffi::Dictionary& attrs,
                  WorkspaceRule workspace, Problem& p, Arrays& a) {
  if (Failure failure = read_attributes(attrs, p)) return failure;
  const Program& program = *p.program;
  // The sizes may have been symbolic. The first final state is [V, D, B, H].
  const auto sequence = args.get<ffi::AnyBuffer>(0);
  auto final = rets.get<ffi::AnyBuffer>(program.outputs.size());
  if (!sequence || sequence->dimensions().size() < 4 || !final ||
      (*final)->dimensions().size() != 4)
    return "the call needs a sequence first, and states of rank 4";
  const auto dims = (*final)->dimensions();
  p.groups = dims[0] * dims[1], p.directions = static_cast<int>(dims[1]);
  p.batch = dims[2], p.hidden = dims[3], p.steps = sequence->dimensions()[p.time_major ? 1 : 2];
  if (!program.fits(p.hidden)) return "a product is wider than the states";

  const ffi::DataType real = kTypes[static_cast<int>(p.dtype)],
                      acc = real == ffi::F64 ? ffi::F64 : ffi::F32;
  const auto type = [&](const Sequence& s) {
    return s.storage == Storage::kReal ? real : s.storage == Storage::kAcc ? acc : ffi::PRED;
  };
  const int64_t positions = p.groups * p.batch * p.steps, state = p.groups * p.batch * p.hidden;
  Buffers b(args, rets);
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    const Sequence& s = program.inputs[i];
    const Presence presence = program.reads(i) ? kRequired : kOptional;
    a.inputs[i] = p.features && i == 0
                      ? b.operand("x", real, dims[0] * p.batch * p.steps * p.features)
                      : b.operand("an input", type(s), positions * s.width(p.hidden), presence);
  }
  for (int i = 0; i < p.cell.states; ++i)
    a.initial[i] = b.operand("a state", acc, state, kOptional);
  for (int i = 0; i < p.cell.products; ++i) {
    const ProductShape& shape = program.products[i];
    a.recurrent[i] =
        b.operand("recurrent", real, p.groups * shape.rows(p.hidden) * shape.columns(p.hidden));
  }
  a.vectors = b.operand("vectors", acc, p.groups * p.cell.vectors * p.hidden);
  a.lengths =
      static_cast<const int32_t*>(b.operand("lengths", ffi::S32, dims[0] * p.batch, kOptional));
  if (p.features)
    a.input_weights = b.operand("W", real, p.groups * p.features * p.cell.gates * p.hidden);
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const Sequence& s = program.outputs[i];
    a.outputs[i] = b.result("an output", type(s), positions * s.width(p.hidden));
  }
  for (int i = 0; i < p.cell.states; ++i) a.final[i] = b.result("a final state", acc, state);
  a.totals = b.result("totals", acc, state * p.cell.totals);
  if (p.is_window) {
    a.unfinished = static_cast<int32_t*>(b.result("unfinished", ffi::S32, 1 + p.groups * p.batch));
    a.unfinished_before = static_cast<const int32_t*>(
        b.operand("unfinished", ffi::S32, 1 + p.groups * p.batch, kOptional));
    if (!b.failure) b.failure = read_window(attrs, a, p);
  }
  if (!b.failure) a.workspace = b.workspace(workspace(p).bytes(p));
  if (a.unfinished_before) {
    for (size_t i = 0; i < program.outputs.size(); ++i) b.require_alias(a.outputs[i]);
    b.require_alias(a.workspace);
  }
  return b.failure;
}

}  // namespace

ffi::ErrorOr<Call> decode(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attrs,
                          WorkspaceRule workspace) {
  Call call{};
  if (const Failure failure = read_call(args, rets, attrs, workspace, call.problem, call.arrays)) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "jaxrnn: " + *failure +
        ". If this program was exported by another version of jaxrnn, export it again."));
  }
  return call;
}

std::optional<Problem> problem_from_attributes(ffi::Dictionary attrs) {
  Problem p{};
  if (read_attributes(attrs, p)) return {};
  for (const int64_t size : {p.groups, p.batch, p.steps, p.hidden}) {
    if (size < 1 || size > INT32_MAX) return {};
  }
  if (!p.program->fits(p.hidden)) return {};
  return p;
}

}  // namespace jaxrnn
