// What follows a product or a convolution, while its result is still in the cache:
// activation(y * scale + bias + residual).
#pragma once

#include "parallel.h"

namespace jprim {

// layers.py has these in the same order.
enum ActivationKind : int32_t { kClamp, kTanhGelu, kExactGelu, kSilu, kSigmoid, kTanh };

struct EndingOptions {
  int32_t activation;
  // The limits of kClamp.
  float low, high;
};

class Ending {
 public:
  // The scale and the bias have a value for each column of `y`. An empty buffer is absent.
  Ending(const Floats& scale, const Floats& bias, const Floats& residual, EndingOptions options,
         const Floats& y);

  void Apply(Range rows, Range columns) const;
  void Apply(Range rows) const { Apply(rows, {0, width_}); }

  bool fits;

 private:
  template <typename Function>
  void ApplyWith(Range rows, Range columns, Function activate) const;

  const float *scale_, *bias_, *residual_;
  EndingOptions options_;
  float* y_;
  int64_t width_;
};

// The start of the signature of a layer: x, its weights, and then what makes its Ending.
template <typename Kernel = ffi::AnyBuffer>
auto WithEnding() {
  return WithPool()
      .Arg<Floats>()
      .Arg<Kernel>()
      .template Arg<Floats>()
      .template Arg<Floats>()
      .template Arg<Floats>()
      .template Attr<EndingOptions>("ending");
}

}  // namespace jprim

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jprim::EndingOptions, StructMember<int32_t>("activation"),
                                      StructMember<float>("low"), StructMember<float>("high"));
