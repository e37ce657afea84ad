// a @ b + bias. The last two axes of a and b are matrices, stored as they are or transposed, and
// those of the bias are [1, n], or [1, 0] if there is none. The axes before them broadcast.

#include <vector>

#include "gemm.h"

namespace jprim {
namespace {

// Finds the matrix of an operand that each matrix of the result takes.
class BatchOf {
 public:
  BatchOf(const Floats& operand, const Floats& result) : data_(operand.typed_data()) {
    const size_t rank = result.dimensions().size();
    int64_t stride = AxisFromEnd(operand, 0) * AxisFromEnd(operand, 1);
    broadcasts = operand.dimensions().size() <= rank;
    for (size_t back = 2; back < rank; ++back) {
      const int64_t size = AxisFromEnd(result, back), own = AxisFromEnd(operand, back);
      broadcasts &= own == size || own == 1;
      axes_.push_back({size, own == 1 ? 0 : stride});
      stride *= own;
    }
  }

  const float* operator[](int64_t index) const {
    const float* matrix = data_;
    for (const Axis& axis : axes_) {
      matrix += index % axis.size * axis.stride;
      index /= axis.size;
    }
    return matrix;
  }

  bool broadcasts;

 private:
  struct Axis {
    int64_t size, stride;
  };
  const float* data_;
  std::vector<Axis> axes_;
};

ffi::Future Matmul(ffi::ThreadPool pool, Floats a, Floats b, Floats bias, RunsAfter,
                   bool a_transposed, bool b_transposed, FloatsOut c) {
  const int64_t m = AxisFromEnd(*c, 1), n = AxisFromEnd(*c, 0), k = AxisFromEnd(a, a_transposed);
  const bool has_bias = Size(bias) > 0;
  const BatchOf as(a, *c), bs(b, *c), biases(bias, *c);
  JPRIM_REQUIRE(as.broadcasts && bs.broadcasts && biases.broadcasts);
  JPRIM_REQUIRE(AxisFromEnd(a, !a_transposed) == m);
  JPRIM_REQUIRE(AxisFromEnd(b, !b_transposed) == k && AxisFromEnd(b, b_transposed) == n);
  JPRIM_REQUIRE(!has_bias || AxisFromEnd(bias, 0) == n);

  const auto multiply = [=](Tasks::Task task, float* results) {
    const auto [i, rows, columns, depth] = task;
    const Factor left{{as[i], a_transposed ? m : k}, a_transposed};
    const Factor right{{bs[i], b_transposed ? k : n}, b_transposed};
    const RowsOf<float> result{results + i * m * n, n};
    Multiply({rows.size, columns.size, depth.size, left.From(rows.begin, depth.begin),
              right.From(depth.begin, columns.begin), result.From(rows.begin, columns.begin), false,
              has_bias && depth.begin == 0 ? biases[i] + columns.begin : nullptr});
  };
  return Tasks(pool, OuterSize(*c, 2), m, n, k).Run(c->typed_data(), multiply);
}

JPRIM_KERNEL(matmul, Matmul,
             WithPool()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .RemainingArgs()
                 .Attr<bool>("a_transposed")
                 .Attr<bool>("b_transposed")
                 .Ret<Floats>());

// The same kernel under the name of each of its uses, so that a profile tells them apart.
const Registration kOtherNames[] = {{"jprim_matmul_grad", matmul_handler},
                                    {"jprim_linear", matmul_handler},
                                    {"jprim_linear_grad", matmul_handler},
                                    {"jprim_conv_pointwise", matmul_handler},
                                    {"jprim_conv_pointwise_grad", matmul_handler}};

}  // namespace
}  // namespace jprim
