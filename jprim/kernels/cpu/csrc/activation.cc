// Elementwise activations.

#include "activation.h"

#include "loops.h"
#include "parallel.h"

namespace jprim {
namespace {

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
