#include "epilogue.h"

#include "activation.h"
#include "loops.h"

namespace jprim {

Epilogue::Epilogue(const Floats& scale, const Floats& bias, const Floats& second_scale,
                   const Floats& second_bias, const Floats& residual, EpilogueOptions options,
                   const Floats& y)
    : fits(true), options_(options), y_(y.typed_data()), width_(AxisFromEnd(y, 0)) {
  const auto optional = [&](const Floats& buffer, int64_t size) {
    fits &= Size(buffer) == 0 || Size(buffer) == size;
    return Size(buffer) > 0 ? buffer.typed_data() : nullptr;
  };
  scale_ = optional(scale, width_);
  bias_ = optional(bias, width_);
  second_scale_ = optional(second_scale, width_);
  second_bias_ = optional(second_bias, width_);
  residual_ = optional(residual, Size(y));
}

template <typename Function>
void Epilogue::ApplyWith(RowsOf<float> rows, int64_t count, Range columns,
                         Function activate) const {
  const float *scale = scale_, *bias = bias_, *second_scale = second_scale_,
              *second_bias = second_bias_;
  for (int64_t i = 0; i < count; ++i) {
    float* y = rows[i] - columns.begin;
    const float* residual = residual_ ? residual_ + (y - y_) : nullptr;
    ForEachVector(columns.begin, columns.begin + columns.size,
                  [=, later = 4 * width_](auto at) JPRIM_BODY {
                    Vec value = at.Load(y);
                    if (scale) value *= at.Load(scale);
                    if (bias) value += at.Load(bias);
                    if (second_scale) value *= at.Load(second_scale);
                    if (second_bias) value += at.Load(second_bias);
                    if (residual) {
                      at.Prefetch(residual + later);
                      value += at.Load(residual);
                    }
                    at.Store(y, activate(value));
                  });
  }
}

void Epilogue::Apply(RowsOf<float> rows, int64_t count, Range columns) const {
  switch (options_.activation) {
    case kTanhGelu:
      return ApplyWith(rows, count, columns, [](Vec x) JPRIM_BODY { return TanhGelu::Value(x); });
    case kExactGelu:
      return ApplyWith(rows, count, columns, [](Vec x) JPRIM_BODY { return ExactGelu::Value(x); });
    case kSilu:
      return ApplyWith(rows, count, columns, [](Vec x) JPRIM_BODY { return Silu::Value(x); });
    case kSigmoid:
      return ApplyWith(rows, count, columns, [](Vec x) JPRIM_BODY { return Sigmoid(x); });
    case kTanh:
      return ApplyWith(rows, count, columns, [](Vec x) JPRIM_BODY { return Tanh(x); });
  }
  if (IsEmpty()) return;
  ApplyWith(rows, count, columns,
            [low = Splat(options_.low), high = Splat(options_.high)](Vec x)
                JPRIM_BODY { return AtMost(AtLeast(x, low), high); });
}

}  // namespace jprim
