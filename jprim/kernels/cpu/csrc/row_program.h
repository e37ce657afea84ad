// The code of a row program. kernels/cpu/row_program.py writes it, as 64-bit integers.
#pragma once

#include <cstdint>

namespace jprim {
namespace row_program {

// Where the element [row, group, column] of a value lies, in floats.
struct Place {
  static constexpr int64_t kScratch = -1, kAbsent = -2;

  // One of the operands, one of the results, which are counted after those, or the scratch.
  int64_t buffer, offset;
  // A column's stride is 1, or else 0.
  int64_t row_stride, group_stride, column_stride;
  // The place moves with the time, or with an int32 operand. That may itself move with the time,
  // and is held between 0 and `last_index`.
  int64_t time_stride, index_buffer, index_stride, last_index;
};

enum Kind : int64_t {
  kCopy,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kInverseRoot,
  kSum,
  kActivate,
  kProduct
};

// Sets `groups` runs of `columns` elements in each row of its result. A sum sets one for each run.
struct Step {
  int64_t kind, groups, columns;
  Place result, left, right;
  // An `ActivationKind`, and the bits of its limits.
  int64_t activation, low, high;
  // A product takes `inputs` elements of `left`. The rest are the arguments of a dense layer.
  int64_t inputs, weights, layout, group_scales, bits;
  Place affine[4];
};

}  // namespace row_program
}  // namespace jprim
