#include "program/schedule.h"

#include <algorithm>
#include <utility>

namespace jaxrnn {
namespace {

// Those that only the end of a step gives.
std::vector<int> results_of(const Program& p) {
  std::vector<int> results = p.states;
  for (const auto& blocks : p.stores) results.insert(results.end(), blocks.begin(), blocks.end());
  results.insert(results.end(), p.totals.begin(), p.totals.end());
  if (!p.backward) results.push_back(p.restart);
  return results;
}

int phase_of_product(const Program& p, int index) {
  if (p.backward) return p.cell.products - index;
  int phase = 0;
  while (!p.products[phase].has(index)) ++phase;
  return phase;
}

std::vector<int> given_to_product(const Program& p, int phase) {
  if (!p.backward)
    return phase + 1 < p.cell.products ? std::vector{p.operands[phase]} : std::vector<int>{};
  if (p.products.empty()) return {};
  const ProductShape& shape = p.products[p.product_in(phase)];
  const auto first = p.gradient.begin() + shape.first_gate;
  return {first, first + shape.gates};
}

}  // namespace

std::vector<Stage> stages_of(const Program& p) {
  std::vector<Stage> stages;
  for (const Operation& op : p.operations) {
    const bool late = op.code == Code::kState || op.code == Code::kProduct || is_reduction(op.code);
    Stage stage = late ? Stage::kLate : op.code == Code::kInput ? Stage::kEarly : Stage::kFixed;
    for (int i = 0; i < info(op.code).operands; ++i) stage = std::max(stage, stages[op.operand(i)]);
    stages.push_back(stage);
  }
  return stages;
}

std::vector<int> prepared_values(const Program& p) {
  const std::vector<Stage> stages = stages_of(p);
  std::vector<bool> wanted(stages.size());
  for (const auto& values : {results_of(p), p.operands, p.gradient}) {
    for (int value : values) wanted[value] = true;
  }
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

Schedule::Schedule(const Program& program) : p_(program) {
  cut();
  place_values();
}

// Leaves in `segment_of` the earliest segment that can have each value.
void Schedule::cut() {
  struct Exchange {
    std::vector<int> sums, maxima;
  };
  std::vector<std::vector<Exchange>> exchanges(p_.cell.phases());
  std::vector<std::pair<int, int>> times;  // the phase, and the exchanges since it began
  for (const Operation& op : p_.operations) {
    std::pair time{op.code == Code::kProduct ? phase_of_product(p_, op.a) : 0, 0};
    for (int i = 0; i < info(op.code).operands; ++i) time = std::max(time, times[op.operand(i)]);
    for (bool waits = is_reduction(op.code); waits; ++time.second) {
      std::vector<Exchange>& own = exchanges[time.first];
      own.resize(std::max<size_t>(own.size(), time.second + 1));
      auto& [sums, maxima] = own[time.second];
      // A packet gives up a bit of its first word, and a maximum must arrive whole.
      const bool is_sum = op.code == Code::kSum;
      waits = sums.size() + maxima.size() == kMostReduced ||
              (!is_sum && maxima.size() == kMostReduced - 1);
      if (!waits) (is_sum ? sums : maxima).push_back(static_cast<int>(times.size()));
    }
    times.push_back(time);
  }

  std::vector<int> firsts;
  for (int phase = 0; phase < p_.cell.phases(); ++phase) {
    firsts.push_back(static_cast<int>(segments.size()));
    for (const auto& [sums, maxima] : exchanges[phase]) {
      segments.push_back({phase, static_cast<int>(sums.size()), static_cast<int>(maxima.size())});
      for (int value : maxima)
        segments.back().of_few += p_.operations[value].code == Code::kLargestOfFew;
      std::vector<int>& both = reduced.emplace_back(sums);
      both.insert(both.end(), maxima.begin(), maxima.end());
      given.emplace_back();
      for (int value : both) given.back().push_back(p_.operations[value].a);
    }
    segments.push_back({phase, 0, 0});
    reduced.emplace_back();
    for (int value : given.emplace_back(given_to_product(p_, phase)))
      causal &= times[value].first <= phase;
  }
  for (const auto& [phase, level] : times) segment_of.push_back(firsts[phase] + level);
}

void Schedule::place_values() {
  const int last = static_cast<int>(segments.size()) - 1;
  std::vector<int> first_use(segment_of.size(), last);
  last_use.assign(segment_of.size(), 0);
  const auto use = [&](int value, int segment) {
    first_use[value] = std::min(first_use[value], segment);
    last_use[value] = std::max(last_use[value], segment);
  };
  for (int value : results_of(p_)) use(value, last);
  for (int s = 0; s <= last; ++s) {
    for (int value : given[s]) use(value, s);
  }
  for (int v = static_cast<int>(segment_of.size()) - 1; v >= 0; --v) {
    const Operation& op = p_.operations[v];
    if (op.code == Code::kProduct || is_reduction(op.code)) continue;  // it comes when it comes
    segment_of[v] = first_use[v];
    for (int i = 0; i < info(op.code).operands; ++i) use(op.operand(i), segment_of[v]);
  }
}

Carried Schedule::carry(const std::vector<bool>& kept) const {
  Carried carried{std::vector(kept.size(), -1)};
  std::vector<int> busy_until;  // for each slot
  for (int s = 0; s < static_cast<int>(segments.size()); ++s) {
    for (size_t v = 0; v < kept.size(); ++v) {
      if (!kept[v] || segment_of[v] != s || last_use[v] <= s) continue;
      auto slot =
          std::find_if(busy_until.begin(), busy_until.end(), [&](int end) { return end < s; });
      if (slot == busy_until.end()) slot = busy_until.insert(slot, 0);
      *slot = last_use[v];
      carried.slots[v] = static_cast<int>(slot - busy_until.begin());
    }
  }
  carried.count = static_cast<int>(busy_until.size());
  return carried;
}

std::vector<bool> Schedule::in_registers() const {
  std::vector<bool> kept;
  for (const Stage stage : stages_of(p_))
    kept.push_back(stage == Stage::kLate && p_.operations[kept.size()].code != Code::kState);
  return kept;
}

}  // namespace jaxrnn
