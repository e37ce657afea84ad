// What follows a product or a convolution, while its result is still in registers or the cache:
// activation((y * scale + bias) * second_scale + second_bias + residual).
#pragma once

#include "panels.h"

namespace jprim {

// layers.py has these in the same order.
enum ActivationKind : int32_t { kClamp, kTanhGelu, kExactGelu, kSilu, kSigmoid, kTanh };

struct EpilogueOptions {
  int32_t activation;
  // The limits of kClamp.
  float low, high;
};

class Epilogue {
 public:
  // The scales and the biases have a value for each column of `y`. An empty buffer is absent.
  Epilogue(const Floats& scale, const Floats& bias, const Floats& second_scale,
           const Floats& second_bias, const Floats& residual, EpilogueOptions options,
           const Floats& y);

  // With no residual, and for any y. Each of the scales and biases may be null.
  explicit Epilogue(std::array<const float*, 4> affine,
                    EpilogueOptions options = {kClamp, -kInfinity, kInfinity})
      : fits(true),
        scale_(affine[0]),
        bias_(affine[1]),
        second_scale_(affine[2]),
        second_bias_(affine[3]),
        options_(options) {}

  // To `count` rows that start at the first of `columns`.
  void Apply(RowsOf<float> rows, int64_t count, Range columns) const;
  void Apply(Range rows, Range columns) const {
    Apply({y_ + rows.begin * width_ + columns.begin, width_}, rows.size, columns);
  }
  void Apply(Range rows) const { Apply(rows, {0, width_}); }

  // Whether there is something to do, and little enough of it for `InRegisters`.
  bool IsShort() const { return options_.activation == kClamp && !IsEmpty(); }
  bool IsLong() const { return options_.activation != kClamp; }

  // A function that ends the sums for `at`, in a run of y that starts at `column`.
  template <typename Position>
  JPRIM_INLINE auto InRegisters(Position at, int64_t column) const {
    const auto load = [&](const float* row, float neutral)
                          JPRIM_BODY { return row ? at.Load(row + column) : Splat(neutral); };
    const Vec scale = load(scale_, 1), bias = load(bias_, -0.0f);
    const Vec second_scale = load(second_scale_, 1), second_bias = load(second_bias_, -0.0f);
    const Vec low = Splat(options_.low), high = Splat(options_.high);
    return [=, residual = residual_, y = y_](Vec sums, const float* run) JPRIM_BODY {
      Vec value = (sums * scale + bias) * second_scale + second_bias;
      if (residual) value += at.Load(residual + (run - y));
      return AtMost(AtLeast(value, low), high);
    };
  }

  JPRIM_INLINE void Prefetch(const float* run) const {
    if (residual_) __builtin_prefetch(residual_ + (run - y_));
  }

  bool fits;

 private:
  // Whether a clamp's epilogue leaves y as it is.
  bool IsEmpty() const {
    const bool is_limited = options_.low > -kInfinity || options_.high < kInfinity;
    return !scale_ && !bias_ && !second_scale_ && !second_bias_ && !residual_ && !is_limited;
  }

  template <typename Function>
  void ApplyWith(RowsOf<float> rows, int64_t count, Range columns, Function activate) const;

  const float *scale_{}, *bias_{}, *second_scale_{}, *second_bias_{}, *residual_{};
  EpilogueOptions options_;
  float* y_{};
  int64_t width_{};
};

// The start of the signature of a layer: x, its weights, and then what makes its Epilogue.
template <typename Kernel = ffi::AnyBuffer>
auto WithEpilogue() {
  return WithPool()
      .Arg<Floats>()
      .Arg<Kernel>()
      .template Arg<Floats>()
      .template Arg<Floats>()
      .template Arg<Floats>()
      .template Arg<Floats>()
      .template Arg<Floats>()
      .template Attr<EpilogueOptions>("epilogue");
}

}  // namespace jprim

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jprim::EpilogueOptions, StructMember<int32_t>("activation"),
                                      StructMember<float>("low"), StructMember<float>("high"));
