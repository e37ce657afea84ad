// A dense layer, with its weights in any type and layout, and its epilogue.

#include "partition.h"

namespace jprim {
namespace layers {

ffi::Future Dense(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer kernel, Floats scale, Floats bias,
                  Floats second_scale, Floats second_bias, Floats residual, EpilogueOptions options,
                  int32_t layout, ffi::AnyBuffer group_scales, int32_t bits, FloatsOut y) {
  const int64_t m = OuterSize(x, 1), k = AxisFromEnd(x, 0), n = AxisFromEnd(*y, 0);
  const Epilogue epilogue(scale, bias, second_scale, second_bias, residual, options, *y);
  const auto weights = Weights::In(kernel, layout, k, n, &group_scales);
  JPRIM_REQUIRE(weights && epilogue.fits && OuterSize(*y, 1) == m);
  JPRIM_REQUIRE(weights->Takes(bits) && (k > 0 || bits == 0));
  const Factor left{{x.typed_data(), k}};
  const auto multiply = [=](Tasks::Task task, float* result) {
    const auto [_, rows, columns, depth] = task;
    Multiply({rows.size, columns.size, k, left.From(rows.begin, 0), weights->From(0, columns.begin),
              RowsOf<float>{result, n}.From(rows.begin, columns.begin), false, Streams(m, *weights),
              bits, &epilogue, columns.begin});
  };
  return Tasks(Threads(pool), 1, m, n, k, Tasks::OfLayer(m, *weights, bits))
      .Run(pool, y->typed_data(), multiply);
}

JPRIM_KERNEL(linear_fused, Dense,
             WithEpilogue()
                 .Attr<int32_t>("layout")
                 .Arg<ffi::AnyBuffer>()
                 .Attr<int32_t>("bits")
                 .Ret<Floats>());

}  // namespace layers
}  // namespace jprim
