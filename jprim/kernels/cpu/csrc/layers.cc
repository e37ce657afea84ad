// A dense layer or a convolution, with its weights in any type and layout, and its epilogue. Each
// task makes a block of the result. A convolution's rows are patches, gathered a block at a time.

#include "blocks.h"
#include "epilogue.h"
#include "stencil.h"
#include "weights.h"

namespace jprim {
namespace layers {

// `left(rows, depth)` gives a block of the left operand, which is at most `deepest` long.
template <typename Left>
ffi::Future Run(ffi::ThreadPool& pool, Left left, int64_t k, int64_t deepest, Weights weights,
                Epilogue epilogue, const Floats& y) {
  const Blocks blocks(OuterSize(y, 1), AxisFromEnd(y, 0), k, Threads(pool));
  const RowsOf<float> result{y.typed_data(), blocks.n};
  const int64_t step = EvenStep(k, deepest, kLanes);
  const bool has_few_rows = blocks.m <= kFewRows, tiles_end = epilogue.IsShort() && !has_few_rows;
  return RunTasks(pool, blocks.Count(), [=](int64_t task) {
    const auto [rows, columns] = blocks.At(task);
    for (int64_t i = 0; i == 0 || i * step < k; ++i) {
      const Range depth = Piece(i, step, k);
      WeightProduct product{rows.size,
                            columns.size,
                            depth.size,
                            left(rows, depth),
                            weights.From(depth.begin, columns.begin),
                            result.From(rows.begin, columns.begin),
                            i > 0,
                            has_few_rows};
      if (tiles_end && (i + 1) * step >= k)
        product.epilogue = &epilogue, product.column = columns.begin;
      MultiplyWeights(product);
    }
    if (!tiles_end) epilogue.Apply(rows, columns);
  });
}

ffi::Future Dense(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer kernel, Floats scale, Floats bias,
                  Floats second_scale, Floats second_bias, Floats residual, EpilogueOptions options,
                  int32_t layout, FloatsOut y) {
  const int64_t k = AxisFromEnd(x, 0), n = AxisFromEnd(*y, 0);
  const Epilogue epilogue(scale, bias, second_scale, second_bias, residual, options, *y);
  JPRIM_REQUIRE(epilogue.fits && OuterSize(x, 1) == OuterSize(*y, 1));
  JPRIM_REQUIRE(Weights::Fit(kernel, layout, k, n));
  const auto left = [all = RowsOf<const float>{x.typed_data(), k}](Range rows, Range depth) {
    return all.From(rows.begin, depth.begin);
  };
  return Run(pool, left, k, 1 << 13, Weights::In(kernel, layout, k, n), epilogue, *y);
}

// A block of the patches [pixels, taps * channels], with zeros for the padding. It lasts until this
// thread asks for the next.
RowsOf<const float> GatherPatches(const Stencil& stencil, const float* x, int64_t channels,
                                  Range pixels, Range depth) {
  // Rows do not start a power of two apart, and a copy may run a vector past its end.
  constexpr int64_t kStride = kBlockDepth + 16;
  alignas(64) static thread_local float own_block[kBlockRows * kStride];
  float* const block = own_block;
  const Stencil::Axis last = stencil.axes[2];
  // Without gaps between them, a row of taps sees one run of x.
  const int64_t run_taps = last.dilation == 1 ? last.taps : 1, run = run_taps * channels;
  const int64_t end = depth.begin + depth.size, line_length = last.other * channels;
  for (int64_t index = depth.begin / run; index * run < end; ++index) {
    const int64_t first = std::max(depth.begin, index * run), tap = index * run_taps;
    const int64_t size = std::min(end, (index + 1) * run) - first;
    const int64_t shift =
        (tap % last.taps * last.dilation - last.before) * channels + first - index * run;
    stencil.ForEachLine(
        pixels.begin, pixels.size, [=, &stencil](int64_t line, int64_t i, int64_t stop) {
          const int64_t partner = stencil.PartnerLine(line, tap / last.taps);
          for (; i < stop; ++i) {
            float* patch =
                block + (line * last.own + i - pixels.begin) * kStride + first - depth.begin;
            const int64_t start = i * last.stride * channels + shift;
            const int64_t low = partner < 0 ? size : std::clamp<int64_t>(-start, 0, size);
            const int64_t high = std::clamp(line_length - start, low, size);
            std::fill(patch, patch + low, 0.0f);
            if (low < high) {
              ForEachVector(0, high - low,
                            [to = patch + low, from = x + partner * line_length + start + low](
                                auto at) JPRIM_BODY { Full{at.offset}.Store(to, at.Load(from)); });
            }
            std::fill(patch + high, patch + size, 0.0f);
          }
        });
  }
  return {block, kStride};
}

// The weights are [taps * in, out], and `window` holds the taps along each of the three axes.
ffi::Future Conv(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer kernel, Floats scale, Floats bias,
                 Floats second_scale, Floats second_bias, Floats residual, EpilogueOptions options,
                 int32_t layout, Steps steps, Steps window, FloatsOut y) {
  const Epilogue epilogue(scale, bias, second_scale, second_bias, residual, options, *y);
  JPRIM_REQUIRE(epilogue.fits && Stencil::Fits(x, window, *y, steps));
  const Stencil stencil(*y, window, x, steps, true);
  const int64_t channels = AxisFromEnd(x, 0), k = stencil.Taps() * channels, n = AxisFromEnd(*y, 0);
  JPRIM_REQUIRE(Weights::Fit(kernel, layout, k, n));
  const auto left = [=, x = x.typed_data()](Range pixels, Range depth) {
    return GatherPatches(stencil, x, channels, pixels, depth);
  };
  return Run(pool, left, k, kBlockDepth, Weights::In(kernel, layout, k, n), epilogue, *y);
}

JPRIM_KERNEL(linear_fused, Dense, WithEpilogue().Attr<int32_t>("layout").Ret<Floats>());
JPRIM_KERNEL(conv_fused, Conv,
             WithEpilogue()
                 .Attr<int32_t>("layout")
                 .Attr<Steps>("steps")
                 .Attr<Steps>("window")
                 .Ret<Floats>());

}  // namespace layers
}  // namespace jprim
