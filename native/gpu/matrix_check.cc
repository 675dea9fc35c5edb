#include "gpu/matrix_check.h"

#include <cstdio>

#include "gpu/compile/driver.h"
#include "gpu/compile/images.h"
#include "gpu/compile/memo.h"
#include "gpu/portable/matrix/known_tiles.h"

namespace jaxrnn::gpu {
namespace {

Failure compare(MatrixCores cores, const KnownSums& sums) {
  for (int type = 0; type < 1 + has_bfloat16(cores); ++type) {
    for (int row = 0; row < rows_of(cores); ++row) {
      for (int output = 0; output < kFragmentOutputs; ++output) {
        int expected = 0;
        for (int input = 0; input < kFragmentInputs; ++input)
          expected += known_operand(row, input) * known_weight(input, output);
        if (sums.at[type][row][output] == expected) continue;
        return std::string("a sum in ") + (type ? "bfloat16" : "float16") + " is " +
               std::to_string(sums.at[type][row][output]) + " and not " + std::to_string(expected);
      }
    }
  }
  return {};
}

Failure check(int ordinal, const driver::Card& card) {
  const MatrixCores cores = card.limits.matrix_cores;
  const std::string* image = nullptr;
  if (Failure failure = get_image(matrix_check_source(cores), card.architecture, image))
    return failure;
  const driver::Scope scope(ordinal);
  void *module = nullptr, *kernel = nullptr;
  KnownSums sums{};
  Failure failure = scope.failure;
  if (!failure) failure = driver::load(*image, module);
  if (!failure) failure = driver::find_kernel(module, "check_matrix_cores", 0, false, kernel);
  if (!failure)
    failure =
        driver::run_and_read(module, kernel, lanes_of(cores), "known_sums", &sums, sizeof sums);
  return failure ? failure : compare(cores, sums);
}

}  // namespace

std::string matrix_check_source(MatrixCores cores) {
  return std::string("#define JAXRNN_CORES k") + name_of(cores) +
         "\n#include \"gpu/portable/matrix/check.cuh\"\n";
}

bool matrix_cores_work(int ordinal) {
  static auto& known = *new Memo<int, bool>;
  const bool* works = nullptr;
  const Failure unknown = known.get(ordinal, works, [&](bool& made) -> Failure {
    const driver::Card* card = nullptr;
    if (Failure failure = driver::describe(ordinal, card)) return failure;
    const Failure failure = check(ordinal, *card);
    if (failure) {
      std::fprintf(
          stderr,
          "jaxrnn: warning: the matrix cores of GPU %d (%s) failed their check: %s. Its "
          "kernels will use plain multiply-adds, which are slower. Please report this, with "
          "the output of `python -m jaxrnn`.\n",
          ordinal, card->architecture.c_str(), failure->c_str());
    }
    made = !failure;
    return {};
  });
  return !unknown && *works;
}

}  // namespace jaxrnn::gpu
