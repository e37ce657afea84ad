// Elementwise activations. Each is a value and a slope on one vector.

#include "loops.h"
#include "parallel.h"

namespace jprim {
namespace {

// Beyond this, gelu is exactly 0 or x in float32.
constexpr float kGeluLimit = 14.5f;

JPRIM_INLINE Vec ClampForGelu(Vec x) {
  return AtMost(AtLeast(x, Splat(-kGeluLimit)), Splat(kGeluLimit));
}

// x * sigmoid(z) with z = kLinear * x + kCubic * x^3. Unlike 1 + tanh, that does not cancel.
struct TanhGelu {
  static constexpr float kLinear = 1.59576912f;   // 2 sqrt(2 / pi)
  static constexpr float kCubic = 0.0713548163f;  // 0.044715 kLinear

  // exp(-|z|)
  static JPRIM_INLINE Vec Decay(Vec x) {
    return ExpOfNegative(Abs(x) * (-kLinear - kCubic * (x * x)));
  }
  static JPRIM_INLINE Vec Value(Vec x) {
    const Vec decay = Decay(x);
    return (x < 0 ? AtLeast(x, Splat(-kGeluLimit)) * decay : x) / (1 + decay);
  }
  static JPRIM_INLINE Vec Slope(Vec x) {
    x = ClampForGelu(x);
    const Vec decay = Decay(x), larger = 1 / (1 + decay), smaller = decay * larger;
    return (x < 0 ? smaller : larger) + x * (kLinear + 3 * kCubic * (x * x)) * smaller * larger;
  }
};

// x * P(X < x) for a standard normal X.
struct ExactGelu {
  static constexpr float kInverseSqrt2Pi = 0.398942280f;

  static JPRIM_INLINE Vec Gaussian(Vec x) { return ExpOfNegative(-0.5f * x * x); }

  static JPRIM_INLINE Vec Cdf(Vec x, Vec gaussian) {
    // A minimax fit of P(X > |x|) / (t * gaussian), to a relative 3e-8 up to kGeluLimit.
    constexpr float kTailSeries[] = {-0.0291578643f, 0.144030823f,   -0.255838818f,
                                     0.1593195f,     -0.0232122307f, 0.105552455f,
                                     0.119821298f,   0.139863514f,   0.139621307f};
    const Vec t = 1 / (1 + 0.35f * Abs(x));
    const Vec tail = Polynomial(t, kTailSeries) * t * gaussian;
    return x < 0 ? tail : 1 - tail;
  }
  static JPRIM_INLINE Vec Value(Vec x) {
    return AtLeast(x, Splat(-kGeluLimit)) * Cdf(x, Gaussian(x));
  }
  static JPRIM_INLINE Vec Slope(Vec x) {
    x = ClampForGelu(x);
    const Vec gaussian = Gaussian(x);
    return Cdf(x, gaussian) + kInverseSqrt2Pi * x * gaussian;
  }
};

// x * sigmoid(x)
struct Silu {
  // Beyond this, the sigmoid is exactly 0 or 1.
  static constexpr float kLimit = 100;

  static JPRIM_INLINE Vec Value(Vec x) {
    const Vec decay = ExpOfNegative(-Abs(x));
    return (x < 0 ? AtLeast(x, Splat(-kLimit)) * decay : x) / (1 + decay);
  }
  static JPRIM_INLINE Vec Slope(Vec x) {
    const Vec decay = ExpOfNegative(-Abs(x)), larger = 1 / (1 + decay), smaller = decay * larger;
    const Vec within = AtMost(AtLeast(x, Splat(-kLimit)), Splat(kLimit));
    return (x < 0 ? smaller : larger) + within * smaller * larger;
  }
};

// An exponential and a division take about as long as streaming this many elements.
constexpr int64_t kActivationCost = 2;

template <typename Activation>
ffi::Future Activate(ffi::ThreadPool pool, Reals x_buffer, RealsOut y_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), *y_buffer));
  return WithElements(std::tie(x_buffer, y_buffer), [&](auto* x, auto* y) {
    return ParallelRanges(pool, Size(x_buffer), kActivationCost, [=](int64_t begin, int64_t end) {
      ForEachVector(begin, end,
                    [=](auto at) JPRIM_BODY { at.Store(y, Activation::Value(at.Load(x))); });
    });
  });
}

template <typename Activation>
ffi::Future ActivateGrad(ffi::ThreadPool pool, Reals dy_buffer, Reals x_buffer,
                         RealsOut dx_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), dy_buffer, *dx_buffer));
  return WithElements(std::tie(dy_buffer, x_buffer, dx_buffer), [&](auto* dy, auto* x, auto* dx) {
    return ParallelRanges(pool, Size(x_buffer), kActivationCost, [=](int64_t begin, int64_t end) {
      ForEachVector(begin, end, [=](auto at) JPRIM_BODY {
        at.Store(dx, at.Load(dy) * Activation::Slope(at.Load(x)));
      });
    });
  });
}

ffi::Future Swiglu(ffi::ThreadPool pool, Reals x_buffer, Reals y_buffer, RealsOut z_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), y_buffer, *z_buffer));
  return WithElements(std::tie(x_buffer, y_buffer, z_buffer), [&](auto* x, auto* y, auto* z) {
    return ParallelRanges(pool, Size(x_buffer), kActivationCost, [=](int64_t begin, int64_t end) {
      ForEachVector(begin, end,
                    [=](auto at) JPRIM_BODY { at.Store(z, Silu::Value(at.Load(x)) * at.Load(y)); });
    });
  });
}

ffi::Future SwigluGrad(ffi::ThreadPool pool, Reals dz_buffer, Reals x_buffer, Reals y_buffer,
                       RealsOut dx_buffer, RealsOut dy_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), dz_buffer, y_buffer, *dx_buffer, *dy_buffer));
  const auto buffers = std::tie(dz_buffer, x_buffer, y_buffer, dx_buffer, dy_buffer);
  return WithElements(buffers, [&](auto* dz, auto* x, auto* y, auto* dx, auto* dy) {
    return ParallelRanges(pool, Size(x_buffer), kActivationCost, [=](int64_t begin, int64_t end) {
      ForEachVector(begin, end, [=](auto at) JPRIM_BODY {
        const Vec cotangent = at.Load(dz), gated = at.Load(x), linear = at.Load(y);
        at.Store(dx, cotangent * Silu::Slope(gated) * linear);
        at.Store(dy, cotangent * Silu::Value(gated));
      });
    });
  });
}

#define JPRIM_ACTIVATION(name, Activation)                                        \
  JPRIM_KERNEL(name, Activate<Activation>, WithPool().Arg<Reals>().Ret<Reals>()); \
  JPRIM_KERNEL(name##_grad, ActivateGrad<Activation>,                             \
               WithPool().Arg<Reals>().Arg<Reals>().Ret<Reals>())

JPRIM_ACTIVATION(gelu, TanhGelu);
JPRIM_ACTIVATION(gelu_exact, ExactGelu);
JPRIM_KERNEL(swiglu, Swiglu, WithPool().Arg<Reals>().Arg<Reals>().Ret<Reals>());
JPRIM_KERNEL(swiglu_grad, SwigluGrad,
             WithPool().Arg<Reals>().Arg<Reals>().Arg<Reals>().Ret<Reals>().Ret<Reals>());

}  // namespace
}  // namespace jprim
