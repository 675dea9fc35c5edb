#include "pass.h"

#include <cstdio>

namespace jaxrnn {
namespace {

Dtype acc_of(const Problem& p) { return p.dtype == Dtype::kFloat64 ? p.dtype : Dtype::kFloat32; }

Array sequence_array(const Problem& p, const Sequence& s) {
  const int64_t size = p.groups * p.batch * p.steps * s.width(p.hidden);
  if (s.storage == Storage::kByte) return Array::truths(size);
  return {s.storage == Storage::kReal ? p.dtype : acc_of(p), size};
}

// Of the first `count` arrays.
void fill_padding(const Problem& p, const Operands& in, const std::vector<Sequence>& forms,
                  std::vector<Array>& arrays, size_t count, int byte) {
  for (int64_t i = 0; i < p.groups * p.batch; ++i) {
    const int64_t group = i / p.batch, row = i % p.batch;
    for (int64_t t = length_of(p, in, group, row); t < p.steps; ++t) {
      for (size_t k = 0; k < count; ++k) {
        const int64_t width = forms[k].width(p.hidden);
        arrays[k].poison(position_of(p, group, row, t) * width, width, byte);
      }
    }
  }
}

// Calls `visit(name, mine, theirs, width of a row)` for each array of `b`.
template <class Visit>
void for_pairs(const Problem& p, const Results& a, const Results& b, Visit visit) {
  const std::string pass = p.backward ? "backward " : p.inference ? "inference " : "forward ";
  for (size_t i = 0; i < b.outputs.size(); ++i) {
    visit(pass + "output " + std::to_string(i), a.outputs[a.outputs.size() - b.outputs.size() + i],
          b.outputs[i], p.program->outputs[i].width(p.hidden));
  }
  for (size_t i = 0; i < b.final.size(); ++i)
    visit(pass + "state " + std::to_string(i), a.final[i], b.final[i], p.hidden);
  visit(pass + "totals", a.totals, b.totals, p.hidden * p.cell.totals);
}

}  // namespace

Problem problem_of(const Program& program, Dtype real, const Call& c, bool exact) {
  return {&program, program.cell, real,     program.backward, exact,        c.sets * c.directions,
          c.batch,  c.steps,      c.hidden, c.directions,     c.time_major, c.reverse,
          false,    c.ragged};
}

Operands draw_operands(const Problem& p, bool ragged, std::mt19937& random) {
  const int64_t units = p.groups * p.hidden;
  Operands in;
  for (const ProductShape& shape : p.program->products) {
    const int64_t rows = shape.rows(p.hidden);
    in.recurrent.emplace_back(p.dtype, p.groups * rows * shape.columns(p.hidden),
                              1 / std::sqrt(rows), random);
  }
  in.vectors = {acc_of(p), units * p.cell.vectors, 0.5, random};
  for (int64_t i = 0; ragged && i < p.groups / p.directions * p.batch; ++i)
    in.lengths.push_back(static_cast<int>(random() % (p.steps + 4)) - 1);
  for (int s = 0; s < p.cell.states; ++s)
    in.initial.emplace_back(acc_of(p), units * p.batch, 1, random);
  for (const Sequence& s : p.program->inputs) {
    const double scale = in.inputs.size() < in.recurrent.size() ? kGateScale : 1;
    Array& input = in.inputs.emplace_back(sequence_array(p, s));
    for (int64_t i = 0; i < input.size(); ++i) input.draw(i, scale, random);
  }
  return in;
}

Factors draw_factors(const Problem& p, Operands& in, std::mt19937& random) {
  const int64_t columns = p.cell.gates * p.hidden, sets = p.groups / p.directions;
  Factors f{{p.dtype, sets * p.batch * p.steps * p.features},
            {p.dtype, p.groups * p.features * columns, 2 / std::sqrt(p.features), random}};
  // Features of very different sizes must all keep their digits.
  std::vector<double> scales(p.features, 1);
  if (p.dtype != Dtype::kFloat16) scales[0] = 0x1p60, scales[1] = 0x1p-60;
  for (int64_t i = 0; i < f.weights.size(); ++i)
    f.weights.set(i, f.weights[i] / scales[i / (p.directions * columns) % p.features]);
  for (int64_t i = 0; i < p.groups * p.batch; ++i) {
    const int64_t group = i / p.batch, set = group / p.directions, direction = group % p.directions;
    for (int64_t t = 0; t < length_of(p, in, group, i % p.batch); ++t) {
      const int64_t position = position_of(p, group, i % p.batch, t);
      const int64_t first = position / p.directions * p.features;
      for (int64_t k = 0; direction == 0 && k < p.features; ++k)
        f.x.draw(first + k, scales[k], random);
      for (int64_t column = 0; column < columns; ++column) {
        double sum = 0;
        for (int64_t k = 0; k < p.features; ++k) {
          sum += f.x[first + k] *
                 f.weights[((set * p.features + k) * p.directions + direction) * columns + column];
        }
        in.inputs[0].set(position * columns + column, sum);
      }
    }
  }
  return f;
}

Results run_pass(const Backend& backend, const Problem& p, Operands in, bool in_place) {
  fill_padding(p, in, p.program->inputs, in.inputs, in.inputs.size(), 0xff);
  const int64_t state = p.groups * p.batch * p.hidden;
  Results out{
      {}, std::vector(p.cell.states, Array(acc_of(p), state)), {acc_of(p), state * p.cell.totals}};
  for (const Sequence& s : p.program->outputs) out.outputs.push_back(sequence_array(p, s));
  const int shared = in_place ? p.cell.products : 0;
  std::copy_n(in.inputs.begin(), shared, out.outputs.begin());
  fill_padding(p, in, p.program->outputs, out.outputs, shared, 0);

  const auto place = [&](Array& a) { return backend.memory.place_array(a); };
  const auto place_all = [&](std::vector<Array>& arrays, auto* pointers) {
    std::transform(arrays.begin(), arrays.end(), pointers, place);
  };
  Arrays a{};
  place_all(in.recurrent, a.recurrent), a.vectors = place(in.vectors), a.totals = place(out.totals);
  a.lengths = backend.memory.place_array(in.lengths);
  place_all(in.initial, a.initial), place_all(in.inputs, a.inputs);
  place_all(out.final, a.final), place_all(out.outputs, a.outputs);
  std::copy_n(a.outputs, shared, a.inputs);
  backend.run(p, a);
  backend.memory.fetch();
  return out;
}

void find_errors(const Problem& p, const Results& results, const Results& expected,
                 const std::vector<double>& units, Faults& faults) {
  for_pairs(p, results, expected, [&](auto name, const Array& a, const Array& b, int64_t width) {
    const double error = units.empty() ? relative_error(a, b) : relative_error(a, b, width, units);
    if (error <= tolerance_of(p.dtype, p.exact)) return;
    char text[64];
    std::snprintf(text, sizeof text, " has error %.2g", error);
    faults.push_back(name + text);
  });
}

void find_changes(const Problem& p, const Results& results, const Results& again, Faults& faults) {
  for_pairs(p, results, again, [&](auto name, const Array& a, const Array& b, int64_t) {
    if (!a.same_bits(b)) faults.push_back(name + " has other bits than in the first run");
  });
}

}  // namespace jaxrnn
