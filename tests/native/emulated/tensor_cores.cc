#include "emulated/tensor_cores.h"

#include <deque>
#include <map>
#include <utility>

#include "emulated/async.h"

namespace emulation {
namespace {

// A row of A or a column of B: 16 values, two to a word.
using Line = std::array<uint32_t, 8>;

// Four neighbouring lanes hold a line between them, in two of their words each.
Line line_in_lanes(const Offer* offers, unsigned line, int first_word, int second_word) {
  Line words;
  for (int i = 0; i < 4; ++i) {
    words[i] = offers[line * 4 + i][first_word];
    words[4 + i] = offers[line * 4 + i][second_word];
  }
  return words;
}

// Without swizzling, a matrix is tiles of 8 lines by 8 values. A descriptor gives, in 16 bytes, the
// first one's address, and the steps to the next one along a line and across the lines.
Line line_in_shared(uint64_t descriptor, unsigned line) {
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) * 16; };
  const uint32_t first = field(0) + line / 8 * field(32) + line % 8 * 16;
  return bit_cast<Line>(std::array{shared_at<uint4>(first), shared_at<uint4>(first + field(16))});
}

// A lane has these two rows of A and of the result.
using Rows = std::array<Line, 2>;

Rows rows_in_lanes(const Offer* offers) {
  const unsigned row = lane_index() / 4;
  return {line_in_lanes(offers, row, 0, 2), line_in_lanes(offers, row, 1, 3)};
}

// Adds this lane's share of 16 x 8 results to d.
template <class Column>
void accumulate(const Values& values, float* d, const Rows& rows, Column column) {
  for (int n = 0; n < 2; ++n) {
    const Line b = column(lane_index() % 4 * 2 + n);
    for (int m = 0; m < 2; ++m) {
      float low = 0, high = 0;
      for (int k = 0; k < 8; ++k) {
        low += values[rows[m][k] & 0xffff] * values[b[k] & 0xffff];
        high += values[rows[m][k] >> 16] * values[b[k] >> 16];
      }
      d[2 * m + n] += low + high;
    }
  }
}

// A thread's warpgroup MMAs, in groups. Each runs when its group ends, or when that is waited for.
using Group = std::vector<std::function<void()>>;
struct Queue {
  Group open;
  std::deque<Group> ended;
};
std::map<std::pair<unsigned, unsigned>, Queue> queues;

Queue& own_queue() { return queues[{blockIdx.x, threadIdx.x}]; }

void finish(Group& group) {
  for (const auto& multiply : group) multiply();
  group.clear();
}

template <class FindRows>
void enqueue(const Values& values, float (&d)[16], FindRows find_rows, uint64_t b, bool add) {
  own_queue().open.push_back([=, &values, &d] {
    if (!add) std::fill_n(d, 16, 0);
    const Rows rows = find_rows();
    for (int set = 0; set < 4; ++set)
      accumulate(values, d + 4 * set, rows, [&](int n) { return line_in_shared(b, 8 * set + n); });
  });
}

}  // namespace

const Values& values_of(bool bfloat16) {
  static const auto tables = [] {
    std::array<Values, 2> all;
    for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
      all[0].push_back(bit_cast<_Float16>(uint16_t(bits)));
      all[1].push_back(bit_cast<float>(bits << 16));
    }
    return all;
  }();
  return tables[bfloat16];
}

void load_matrices(uint32_t (&b)[2], uint32_t address) {
  const uint4 row = lane_index() < 16 ? shared_at<uint4>(address) : uint4{};
  const Offer* rows = exchange("ldmatrix", &row, sizeof row);
  for (int i = 0; i < 2; ++i) b[i] = rows[8 * i + lane_index() / 4][lane_index() % 4];
}

uint4 load_four_matrices(uint32_t address, bool transposed) {
  const Offer* rows = exchange("ldmatrix", &shared_at<uint4>(address), sizeof(uint4));
  const unsigned line = lane_index() / 4, pair = lane_index() % 4;
  const auto word = [&](int i) -> uint32_t {
    const auto value = [&](int row) {
      return rows[8 * i + row][line / 2] >> line % 2 * 16 & 0xffff;
    };
    return transposed ? value(2 * pair) | value(2 * pair + 1) << 16 : rows[8 * i + line][pair];
  };
  return {word(0), word(1), word(2), word(3)};
}

void mma(const Values& values, float (&d)[4], const uint4& a, const uint2& b) {
  const uint32_t words[] = {a.x, a.y, a.z, a.w, b.x, b.y};
  const Offer* offers = exchange("mma", words, sizeof words);
  accumulate(values, d, rows_in_lanes(offers),
             [&](int n) { return line_in_lanes(offers, n, 4, 5); });
}

// The words lie as in `mma`. Each is one value, whose last 13 bits do not count.
void mma_tf32(float (&d)[4], const uint4& a, const uint2& b) {
  const uint32_t words[] = {a.x, a.y, a.z, a.w, b.x, b.y};
  const Offer* offers = exchange("mma", words, sizeof words);
  const Rows rows = rows_in_lanes(offers);
  const auto value = [](uint32_t word) { return bit_cast<float>(word & ~0x1fffu); };
  for (int i = 0; i < 4; ++i) {
    const Line column = line_in_lanes(offers, lane_index() % 4 * 2 + i % 2, 4, 5);
    for (int k = 0; k < 8; ++k) d[i] += value(rows[i / 2][k]) * value(column[k]);
  }
}

void warpgroup_mma(const Values& values, float (&d)[16], const uint4& a, uint64_t b, bool add) {
  const Rows rows = rows_in_lanes(exchange("wgmma", &a, sizeof a));
  enqueue(values, d, [=] { return rows; }, b, add);
}

void warpgroup_mma(const Values& values, float (&d)[16], uint64_t a, uint64_t b, bool add) {
  const unsigned row = threadIdx.x / lanes % 4 * 16 + lane_index() / 4;
  enqueue(
      values, d, [=] { return Rows{line_in_shared(a, row), line_in_shared(a, row + 8)}; }, b, add);
}

void begin_mmas() { exchange("wgmma.fence", nullptr, 0); }

void end_mmas() {
  exchange("wgmma.commit_group", nullptr, 0);
  Queue& queue = own_queue();
  queue.ended.push_back(std::exchange(queue.open, {}));
  if (flip_coin()) std::for_each(queue.ended.begin(), queue.ended.end(), finish);
}

void await_mmas(size_t pending_groups) {
  exchange("wgmma.wait_group", nullptr, 0);
  for (auto& ended = own_queue().ended; ended.size() > pending_groups; ended.pop_front())
    finish(ended.front());
}

}  // namespace emulation
