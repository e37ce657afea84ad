// Turns a convolution's kernel from [out, in, taps] into [taps, in, out], or back. XLA does that an
// element at a time, which costs a network with its channels first a fifth of its step.

#include "panels.h"

namespace jprim {
namespace layouts {

template <bool kToTaps>
ffi::Future Reverse(ffi::ThreadPool pool, Floats from, FloatsOut to) {
  const Floats by_output = kToTaps ? from : *to, by_tap = kToTaps ? *to : from;
  const int64_t out = AxisFromEnd(by_output, 2), in = AxisFromEnd(by_output, 1);
  const int64_t taps = AxisFromEnd(by_output, 0), length = in * taps;
  JPRIM_REQUIRE(HaveSize(out * length, by_output, by_tap));
  float *const outputs = by_output.typed_data(), *const weights = by_tap.typed_data();

  // Each item is a vector of the weights of every output.
  return ParallelRows(pool, CeilDiv(length, kLanes), out * kLanes, [=](int64_t item) {
    const Tail along{item * kLanes,
                     static_cast<int>(std::min<int64_t>(kLanes, length - item * kLanes))};
    float* rows[kLanes];
    for (int j = 0; j < kLanes; ++j) {
      const int64_t place = std::min(along.offset + j, length - 1);
      rows[j] = weights + (place % taps * in + place / taps) * out;
    }
    const auto reverse = [&](auto at) JPRIM_BODY {
      ForEachVector(0, out, [&](auto across) JPRIM_BODY {
        const auto output = [&](int i) {
          return outputs + std::min(across.offset + i, out - 1) * length;
        };
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          square[i] = kToTaps ? at.Load(output(i)) : across.Load(rows[i]);
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (kToTaps && i < along.count) across.Store(rows[i], square[i]);
          if (!kToTaps && across.offset + i < out) at.Store(output(i), square[i]);
        }
      });
    };
    along.count == kLanes ? reverse(Full{along.offset}) : reverse(along);
  });
}

JPRIM_KERNEL(conv_to_taps, Reverse<true>, WithPool().Arg<Floats>().Ret<Floats>());
JPRIM_KERNEL(conv_from_taps_grad, Reverse<false>, WithPool().Arg<Floats>().Ret<Floats>());

}  // namespace layouts
}  // namespace jprim
