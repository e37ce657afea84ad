// a @ b + bias. The last two axes of a and b are matrices, stored as they are or transposed, and
// those of the bias are [1, n], or [1, 0] if there is none. The axes before them broadcast. All are
// float32, or else float64 and without a bias.

#include <vector>

#include "partition.h"

namespace jprim {
namespace {

// Finds the matrix of an operand that each matrix of the result takes.
template <typename Real>
class BatchOf {
 public:
  BatchOf(const Reals& operand, const Reals& result) : data_(DataOf<Real>(operand)) {
    const size_t rank = result.dimensions().size();
    int64_t stride = AxisFromEnd(operand, 0) * AxisFromEnd(operand, 1);
    broadcasts = operand.dimensions().size() <= rank && TypeOf(operand) == TypeOf(result);
    for (size_t back = 2; back < rank; ++back) {
      const int64_t size = AxisFromEnd(result, back), own = AxisFromEnd(operand, back);
      broadcasts &= own == size || own == 1;
      axes_.push_back({size, own == 1 ? 0 : stride});
      stride *= own;
    }
  }

  const Real* operator[](int64_t index) const {
    const Real* matrix = data_;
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
  const Real* data_;
  std::vector<Axis> axes_;
};

template <typename Real>
ffi::Future MultiplyBatch(ffi::ThreadPool& pool, const Reals& a, const Reals& b, const Reals& bias,
                          bool a_transposed, bool b_transposed, RealsOut c) {
  const int64_t m = AxisFromEnd(*c, 1), n = AxisFromEnd(*c, 0), k = AxisFromEnd(a, a_transposed);
  const bool has_bias = Size(bias) > 0;
  const BatchOf<Real> as(a, *c), bs(b, *c), biases(bias, *c);
  JPRIM_REQUIRE(as.broadcasts && bs.broadcasts && biases.broadcasts);
  JPRIM_REQUIRE(AxisFromEnd(a, !a_transposed) == m);
  JPRIM_REQUIRE(AxisFromEnd(b, !b_transposed) == k && AxisFromEnd(b, b_transposed) == n);
  JPRIM_REQUIRE(!has_bias || (AxisFromEnd(bias, 0) == n && sizeof(Real) == sizeof(float)));

  const bool streams = !a_transposed && Streams(m, FactorOf<Real>{{}, b_transposed});
  const auto multiply = [=](Tasks::Task task, Real* results) {
    const auto [i, rows, columns, depth] = task;
    const FactorOf<Real> left{{as[i], a_transposed ? m : k}, a_transposed};
    const FactorOf<Real> right{{bs[i], b_transposed ? k : n}, b_transposed};
    const RowsOf<Real> result{results + i * m * n, n};
    const Epilogue epilogue({nullptr, reinterpret_cast<const float*>(biases[i])});
    ProductOf<Real> product{rows.size,
                            columns.size,
                            depth.size,
                            left.From(rows.begin, depth.begin),
                            right.From(depth.begin, columns.begin),
                            result.From(rows.begin, columns.begin)};
    product.streams = streams;
    if (has_bias && depth.begin == 0) product.epilogue = &epilogue, product.column = columns.begin;
    Multiply(product);
  };
  return Tasks(Threads(pool), OuterSize(*c, 2), m, n, k,
               streams ? Tasks::kStreamed : Tasks::kUnpacked, true)
      .Run(pool, DataOf<Real>(c), multiply);
}

ffi::Future Matmul(ffi::ThreadPool pool, Reals a, Reals b, Reals bias, RunsAfter, bool a_transposed,
                   bool b_transposed, RealsOut c) {
  JPRIM_REQUIRE(TypeOf(c) == ffi::F32 || TypeOf(c) == ffi::F64);
  const auto multiply = TypeOf(c) == ffi::F32 ? MultiplyBatch<float> : MultiplyBatch<double>;
  return multiply(pool, a, b, bias, a_transposed, b_transposed, c);
}

JPRIM_KERNEL(matmul, Matmul,
             WithPool()
                 .Arg<Reals>()
                 .Arg<Reals>()
                 .Arg<Reals>()
                 .RemainingArgs()
                 .Attr<bool>("a_transposed")
                 .Attr<bool>("b_transposed")
                 .Ret<Reals>());

// The same kernel under the name of each of its uses, so that a profile tells them apart.
const Registration kOtherNames[] = {{"jprim_matmul_grad", matmul_handler},
                                    {"jprim_linear", matmul_handler},
                                    {"jprim_linear_grad", matmul_handler},
                                    {"jprim_conv_pointwise", matmul_handler},
                                    {"jprim_conv_pointwise_grad", matmul_handler}};

}  // namespace
}  // namespace jprim
