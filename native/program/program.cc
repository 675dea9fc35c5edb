#include "program/program.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

namespace jaxrnn {
namespace {

// Hands out the words in order, and remembers the first that is missing or out of range.
class Reader {
 public:
  Reader(const int64_t* words, size_t count) : words_(words), count_(count) {}

  int integer(const char* what, int64_t least, int64_t most) {
    const int64_t word = next(what);
    if (word >= least && word <= most) return static_cast<int>(word);
    fail(std::string(what) + " is " + std::to_string(word) + ", but must be from " +
         std::to_string(least) + " to " + std::to_string(most));
    return static_cast<int>(least);
  }
  int index(const char* what, size_t count) {
    return integer(what, 0, static_cast<int64_t>(count) - 1);
  }
  std::vector<int> indices(const char* what, int wanted, size_t count) {
    std::vector<int> found(wanted);
    for (int& i : found) i = index(what, count);
    return found;
  }
  double number(const char* what) {
    const int64_t word = next(what);
    double value;
    std::memcpy(&value, &word, sizeof value);
    return value;
  }

  void fail(const std::string& why) {
    if (!failure) failure = "the cell's program is malformed: " + why;
  }
  bool exhausted() const { return at_ == count_; }

  Failure failure;

 private:
  int64_t next(const char* what) {
    if (!exhausted()) return words_[at_++];
    fail(std::string("it ends before ") + what);
    return 0;
  }

  const int64_t* words_;
  size_t count_, at_ = 0;
};

std::vector<Sequence> read_sequences(Reader& in, bool outputs) {
  std::vector<Sequence> sequences(in.integer("the count of sequences", !outputs, kMostSequences));
  for (Sequence& s : sequences) {
    s.storage = static_cast<Storage>(in.integer("a sequence's storage", 0, outputs ? 1 : 2));
    s.blocks = in.integer("a sequence's blocks", outputs, kMostGates);
  }
  return sequences;
}

Operation read_operation(Reader& in, const Program& p) {
  Operation op{static_cast<Code>(in.index("an operation's code", std::size(kCodes))), 0, 0, 0, 0};
  if (op.code == Code::kConstant) op.number = in.number("a constant");
  if (op.code == Code::kVector) op.a = in.index("a vector's index", p.cell.vectors);
  if (op.code == Code::kState) op.a = in.index("a state's index", p.cell.states);
  if (op.code == Code::kProduct)
    op.a = in.index("a product's index", p.backward ? 0 : p.cell.gates);
  if (op.code == Code::kInput) {
    op.a = in.index("an input's index", p.inputs.size());
    op.b = in.index("an input's block", p.inputs[op.a].slots());
  }
  int* const operands[] = {&op.a, &op.b, &op.c};
  for (int i = 0; i < info(op.code).operands; ++i)
    *operands[i] = in.index("an operand's slot", p.operations.size());
  return op;
}

// In units of a vector: the registers that a cell thread needs, less those that it would need for
// the states, inputs and prepared values of an LSTM with resets.
int burden_of(const Program& p) {
  int slots = 0;
  for (const Operation& op : p.operations) slots += op.code == Code::kInput;
  const int prepared = static_cast<int>(prepared_values(p).size());
  const int beyond = 2 * p.cell.states + slots + prepared - (p.backward ? 19 : 14);
  return std::max(p.cell.vectors, p.cell.totals) + std::max(beyond, 0);
}

Failure read_program(Reader in, Program& p) {
  in.integer("its format", kProgramFormat, kProgramFormat);
  p.backward = in.integer("its pass", 0, 1);
  p.cell.gates = in.integer("the count of gates", 1, kMostGates);
  p.cell.states = in.integer("the count of states", 1, kMostStates);
  p.cell.vectors = in.integer("the count of vectors", 0, kMostVectors);
  p.cell.totals = in.integer("the count of totals", 0, p.backward ? kMostVectors + kMostStates : 0);
  p.inputs = read_sequences(in, false);
  p.outputs = read_sequences(in, true);
  if (p.inputs[0].storage != Storage::kReal || p.inputs[0].blocks != p.cell.gates)
    in.fail("its first input is not the gates");
  const size_t values = in.integer("the count of operations", 1, kMostOperations);
  while (p.operations.size() < values) p.operations.push_back(read_operation(in, p));

  p.states = in.indices("a state's slot", p.cell.states, values);
  for (const Sequence& s : p.outputs)
    p.stores.push_back(in.indices("an output's slot", s.blocks, values));
  if (p.backward) {
    p.gradient = in.indices("a gradient's slot", p.cell.gates, values);
    p.totals = in.indices("a total's slot", p.cell.totals, values);
  } else {
    p.bounding = in.index("the set of bounding states", size_t{1} << p.cell.states);
    p.cell.bounded = p.bounding & 1;
    p.bound = in.number("the bound");
    if (!(p.bound >= 0 && p.bound <= 1e30)) in.fail("its bound is not a magnitude");
    p.restart = in.index("the restart's slot", values);
  }
  if (!in.exhausted()) in.fail("words follow its end");
  if (!in.failure) p.cell.burden = burden_of(p);
  return in.failure;
}

}  // namespace

Failure intern_program(const int64_t* words, size_t count, const Program*& program) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::string, Program, std::less<>>;  // outlives every thread
  const std::string_view bytes(reinterpret_cast<const char*>(words), count * sizeof(int64_t));
  const std::lock_guard lock(mutex);
  auto found = known.find(bytes);
  if (found == known.end()) {
    Program read{};
    if (Failure failure = read_program({words, count}, read)) return failure;
    found = known.emplace(bytes, std::move(read)).first;
  }
  program = &found->second;
  return {};
}

std::vector<int> results_of(const Program& p) {
  std::vector<int> results = p.states;
  const auto add = [&](const auto& more) {
    results.insert(results.end(), more.begin(), more.end());
  };
  for (const auto& blocks : p.stores) add(blocks);
  add(p.gradient);
  add(p.totals);
  if (!p.backward) results.push_back(p.restart);
  return results;
}

std::vector<Stage> stages_of(const Program& p) {
  std::vector<Stage> stages;
  for (const Operation& op : p.operations) {
    Stage stage = op.code == Code::kState || op.code == Code::kProduct ? Stage::kLate
                  : op.code == Code::kInput                            ? Stage::kEarly
                                                                       : Stage::kFixed;
    for (int i = 0; i < info(op.code).operands; ++i) stage = std::max(stage, stages[op.operand(i)]);
    stages.push_back(stage);
  }
  return stages;
}

std::vector<int> prepared_values(const Program& p) {
  const std::vector<Stage> stages = stages_of(p);
  std::vector<bool> wanted(stages.size());
  for (int value : results_of(p)) wanted[value] = true;
  for (size_t v = 0; v < stages.size(); ++v) {
    const Operation& op = p.operations[v];
    for (int i = 0; stages[v] == Stage::kLate && i < info(op.code).operands; ++i)
      wanted[op.operand(i)] = true;
  }
  std::vector<int> prepared;
  for (size_t v = 0; v < stages.size(); ++v) {
    if (wanted[v] && stages[v] == Stage::kEarly) prepared.push_back(static_cast<int>(v));
  }
  return prepared;
}

}  // namespace jaxrnn
