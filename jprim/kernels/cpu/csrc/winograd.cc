// 3x3 convolutions and their gradients by Winograd's algorithm. The weights are transformed in the
// cache, a block at a time, since they would take four times their own size in memory.
//
// A transform spreads an infinity or a NaN over its whole tile. What comes out not finite is
// computed again as a direct sum.

#include "winograd.h"

#include "column_sums.h"
#include "ending.h"

namespace jprim {
namespace winograd {

// Stands in for the padding. No more channels than this are taken at a time.
constexpr float kPadding[128] = {};

template <size_t N>
JPRIM_INLINE std::array<const float*, N> RowsAt(const std::array<int64_t, N>& pixels,
                                                RowsOf<const float> image) {
  std::array<const float*, N> rows;
  for (size_t i = 0; i < N; ++i)
    rows[i] = pixels[i] < 0 ? kPadding : image.data + pixels[i] * image.stride;
  return rows;
}

// Transforms `count` channels of a square of `x`, into a row of each matrix.
void TransformInputs(const std::array<int64_t, kPoints>& pixels, RowsOf<const float> x,
                     int64_t count, Stack into, int64_t offset) {
  const auto rows = RowsAt(pixels, x);
  ForEachVector(0, count, [&, later = kTile * x.stride](auto at) JPRIM_BODY {
    BothWays<kSide, kSide, FromInputs>(
        [&](int i) JPRIM_BODY {
          at.Prefetch(rows[i] + later);
          return at.Load(rows[i]);
        },
        [&](int point, Vec value)
            JPRIM_BODY { Full{offset + at.offset}.Store(into[point], value); });
  });
}

// Forward, or going back to the gradient of the input.
struct Convolution {
  Stencil stencil;
  Tiling tiling;
  int64_t k, n;
  const float* source;
  float* result;
  // Each is [k, n].
  std::array<Weights, kTaps> taps;
  Ending ending;
  // The tiles and columns of a task, and the channels that it takes at once.
  int64_t height = 0, width = 0, depth = 0;

  int64_t InputsSize() const { return Stack::Size(height * depth); }
  int64_t ScratchSize() const {
    return CeilDiv(k, depth) * InputsSize() + Stack::Size(height * kPanel) +
           Stack::Size(depth * kPanel) + kTaps * depth * kPanel;
  }

  void TransformWeights(Range channels, Range columns, float* room, Stack into) const {
    const float* panels[kTaps];
    for (int i = 0; i < kTaps; ++i) {
      // Going back, the window is turned round.
      const Weights tap =
          taps[stencil.axes[2].forward ? i : kTaps - 1 - i].From(channels.begin, columns.begin);
      panels[i] = static_cast<const float*>(
          tap.AsPanels(channels.size, columns.size, room + i * depth * kPanel).data);
    }
    for (int64_t row = 0; row < channels.size; ++row) {
      for (int64_t column = 0; column < columns.size; column += kLanes) {
        const Full at{row * kPanel + column};
        BothWays<kWindow, kSide, FromTaps>(
            [&](int i) JPRIM_BODY {
              at.Prefetch(panels[i] + 16 * kPanel);
              return at.Load(panels[i]);
            },
            [&](int point, Vec value) JPRIM_BODY { at.Store(into[point], value); });
      }
    }
  }

  // Returns whether they are finite.
  bool StoreOutputs(Stack sums, int64_t offset, int64_t tile, Range columns) const {
    const auto pixels = tiling.Own(tile);
    Vec zeros{};
    ForEachVector(0, columns.size, [&, first = result + columns.begin, n = n](auto at) JPRIM_BODY {
      BothWays<kSide, kTile, ToOutputs>([&](int point)
                                            JPRIM_BODY { return at.Load(sums[point] + offset); },
                                        [&](int i, Vec value) JPRIM_BODY {
                                          if (pixels[i] < 0) return;
                                          zeros += value * 0;
                                          at.Prefetch(first + (pixels[i] + kTile) * n);
                                          at.Store(first + pixels[i] * n, value);
                                        });
    });
    return AreAllZero(zeros);
  }

  void SumDirectly(int64_t tile, Range columns) const {
    const Stencil::Axis last = stencil.axes[2];
    for (const int64_t pixel : tiling.Own(tile)) {
      if (pixel < 0) continue;
      const RowsOf<float> sums{result + pixel * n + columns.begin, 0};
      FillRows(sums, 1, columns.size);
      for (int tap = 0; tap < kTaps; ++tap) {
        const int64_t line = stencil.PartnerLine(pixel / last.own, tap / kWindow);
        const int64_t place = last.Partner(pixel % last.own, tap % kWindow);
        if (line < 0 || place < 0) continue;
        MultiplyWeights({1,
                         columns.size,
                         k,
                         {source + (line * last.other + place) * k, 0},
                         taps[tap].From(0, columns.begin),
                         sums,
                         true,
                         true});
      }
    }
  }

  void Run(Range tiles, Range all_columns, float* scratch) const {
    const int64_t blocks = CeilDiv(k, depth);
    const auto inputs = [&](int64_t block) {
      return Stack(scratch + block * InputsSize(), height * depth);
    };
    const Stack sums(scratch + blocks * InputsSize(), height * kPanel),
        weights(sums.End(), depth * kPanel);
    for (int64_t i = 0; i < tiles.size; ++i) {
      const auto pixels = tiling.Other(tiles.begin + i);
      for (int64_t block = 0; block < blocks; ++block) {
        const Range channels = Piece(block, depth, k);
        TransformInputs(pixels, {source + channels.begin, k}, channels.size, inputs(block),
                        i * depth);
      }
    }
    for (int64_t panel = 0; panel * kPanel < all_columns.size; ++panel) {
      const Range columns = PieceOf(all_columns, panel, kPanel);
      for (int64_t block = 0; block < blocks; ++block) {
        const Range channels = Piece(block, depth, k);
        TransformWeights(channels, columns, weights.End(), weights);
        for (int point = 0; point < kPoints; ++point) {
          MultiplyPanels({tiles.size,
                          columns.size,
                          channels.size,
                          {inputs(block)[point], depth},
                          {weights[point], ffi::F32, Weights::kPanels, weights.stride},
                          {sums[point], kPanel},
                          block > 0});
        }
      }
      for (int64_t i = 0; i < tiles.size; ++i) {
        if (!StoreOutputs(sums, i * kPanel, tiles.begin + i, columns))
          SumDirectly(tiles.begin + i, columns);
      }
    }
    for (int64_t i = 0; i < tiles.size; ++i) {
      const auto pixels = tiling.Own(tiles.begin + i);
      const int64_t length =
          std::count_if(&pixels[0], &pixels[kTile], [](int64_t pixel) { return pixel >= 0; });
      for (int row = 0; row < kTile && pixels[row * kTile] >= 0; ++row)
        ending.Apply({pixels[row * kTile], length}, all_columns);
    }
  }
};

// The weights are [9 * in, out]. Going back they lie in rows, and `source` is the output's
// gradient.
template <bool kForward>
ffi::Future Convolve(ffi::ThreadPool pool, Floats source, ffi::AnyBuffer kernel, Floats scale,
                     Floats bias, Floats residual, EndingOptions options, int32_t layout,
                     Steps steps, FloatsOut result) {
  static constexpr int64_t kSizes[] = {1, kWindow, kWindow};
  const Steps window(kSizes, 3);
  const Ending ending(scale, bias, residual, options, *result);
  JPRIM_REQUIRE(ending.fits && Stencil::Fits(source, window, *result, steps));
  const Stencil stencil(*result, window, source, steps, kForward);
  const int64_t k = AxisFromEnd(source, 0), n = AxisFromEnd(*result, 0);
  const int64_t in = kForward ? k : n, out = kForward ? n : k;
  JPRIM_REQUIRE(Tiling::Fits(stencil) && Weights::Fit(kernel, layout, kTaps * in, out));
  JPRIM_REQUIRE(kForward || layout == Weights::kRows);

  Convolution conv{stencil, Tiling(stencil), k, n, source.typed_data(), result->typed_data(),
                   {},      ending};
  for (int tap = 0; tap < kTaps; ++tap) {
    conv.taps[tap] = Weights::In(kernel, layout, kTaps * in, out).From(tap * in, 0);
    if (!kForward) conv.taps[tap].layout = Weights::kColumns;
  }
  constexpr int64_t kTilesAtOnce = 72, kChannelsAtOnce = kPanel > 16 ? 64 : 128;
  const int64_t tiles = conv.tiling.Count(), threads = pool.num_threads();
  conv.depth = EvenStep(k, kChannelsAtOnce, kLanes);
  conv.height = EvenStep(tiles, kTilesAtOnce, kTileRows);
  conv.width = RoundUp(n, kPanel);
  // Every task transforms its own inputs and weights, so it is cut no finer than the threads need.
  const auto count = [&] { return CeilDiv(tiles, conv.height) * CeilDiv(n, conv.width); };
  while (count() < threads || (count() < 3 * threads && count() % threads != 0)) {
    if (conv.width >= 2 * kPanel && (conv.width > 2 * conv.height || conv.height < 2 * kTileRows)) {
      conv.width = RoundUp(CeilDiv(conv.width, 2), kPanel);
    } else if (conv.height >= 2 * kTileRows) {
      conv.height = RoundUp(CeilDiv(conv.height, 2), kTileRows);
    } else {
      break;
    }
  }
  const int64_t across = CeilDiv(n, conv.width), cost = (tiles + 4) * kPoints * k * n / 8;
  return RunWithScratch(pool, count(), cost, conv.ScratchSize(), [=](int64_t i, float* scratch) {
    conv.Run(Piece(i / across, conv.height, tiles), Piece(i % across, conv.width, n), scratch);
  });
}

struct KernelGradient {
  Tiling tiling;
  int64_t in, out;
  const float *x, *dy;
  // The sizes of a task's block of the kernel, and the tiles that it takes at once.
  int64_t height = 0, width = 0, depth = 0;

  int64_t ScratchSize() const {
    return Stack::Size(depth * height) + Stack::Size(depth * width) + Stack::Size(height * width);
  }

  void TransformOutputs(int64_t tile, Range columns, Stack into, int64_t row) const {
    const auto rows = RowsAt(tiling.Own(tile), {dy + columns.begin, out});
    ForEachVector(0, columns.size, [&, later = kTile * out](auto at) JPRIM_BODY {
      const Full place{(at.offset / kPanel * depth + row) * kPanel + at.offset % kPanel};
      BothWays<kTile, kSide, FromOutputs>(
          [&](int i) JPRIM_BODY {
            at.Prefetch(rows[i] + later);
            return at.Load(rows[i]);
          },
          [&](int point, Vec value) JPRIM_BODY { place.Store(into[point], value); });
    });
  }

  // For one channel of the input, and one vector of the outputs.
  void SumDirectly(Range tiles, int64_t channel, Tail at, float* dkernel) const {
    Vec sums[kTaps] = {};
    for (int64_t tile = tiles.begin; tile < tiles.begin + tiles.size; ++tile) {
      const auto own = tiling.Own(tile);
      const auto other = tiling.Other(tile);
      for (int i = 0; i < kTile * kTile; ++i) {
        for (int tap = 0; own[i] >= 0 && tap < kTaps; ++tap) {
          const int64_t partner =
              other[(i / kTile + tap / kWindow) * kSide + i % kTile + tap % kWindow];
          if (partner >= 0) sums[tap] += x[partner * in + channel] * at.Load(dy + own[i] * out);
        }
      }
    }
    for (int tap = 0; tap < kTaps; ++tap) at.Store(dkernel + (tap * in + channel) * out, sums[tap]);
  }

  void Run(Range all_tiles, Range channels, Range columns, float* dkernel, float* scratch) const {
    const Stack inputs(scratch, depth * height), outputs(inputs.End(), depth * width),
        sums(outputs.End(), height * width);
    for (int64_t block = 0; block * depth < all_tiles.size; ++block) {
      const Range tiles = PieceOf(all_tiles, block, depth);
      for (int64_t i = 0; i < tiles.size; ++i) {
        TransformInputs(tiling.Other(tiles.begin + i), {x + channels.begin, in}, channels.size,
                        inputs, i * height);
        TransformOutputs(tiles.begin + i, columns, outputs, i);
      }
      for (int point = 0; point < kPoints; ++point) {
        MultiplyPanels({channels.size,
                        columns.size,
                        tiles.size,
                        {inputs[point], 1},
                        {outputs[point], ffi::F32, Weights::kPanels, depth * kPanel},
                        {sums[point], width},
                        block > 0,
                        false,
                        height});
      }
    }
    for (int64_t i = 0; i < channels.size; ++i) {
      float* first = dkernel + (channels.begin + i) * out + columns.begin;
      ForEachVector(0, columns.size, [&, step = in * out](auto at) JPRIM_BODY {
        Vec zeros{};
        BothWays<kSide, kWindow, ToTaps>(
            [&](int point) JPRIM_BODY { return at.Load(sums[point] + i * width); },
            [&](int tap, Vec value) JPRIM_BODY {
              zeros += value * 0;
              at.Prefetch(first + tap * step + out);
              at.Store(first + tap * step, value);
            });
        if (AreAllZero(zeros)) return;
        const int lanes = std::min<int64_t>(kLanes, columns.size - at.offset);
        SumDirectly(all_tiles, channels.begin + i, {columns.begin + at.offset, lanes}, dkernel);
      });
    }
  }
};

ffi::Future KernelGrad(ffi::ThreadPool pool, Floats dy, Floats x, RunsAfter, Steps steps,
                       FloatsOut dkernel) {
  JPRIM_REQUIRE(Stencil::Fits(x, *dkernel, dy, steps));
  const Stencil stencil(dy, *dkernel, x, steps, true);
  const int64_t in = AxisFromEnd(x, 0), out = AxisFromEnd(dy, 0), size = Size(*dkernel);
  JPRIM_REQUIRE(Tiling::Fits(stencil) && AxisFromEnd(*dkernel, 1) == in);

  constexpr int64_t kInputsAtOnce = 64, kOutputsAtOnce = 64, kTilesAtOnce = 64;
  KernelGradient gradient{Tiling(stencil), in, out, x.typed_data(), dy.typed_data()};
  gradient.height = EvenStep(in, kInputsAtOnce, kLanes);
  gradient.width = EvenStep(out, RoundUp(kOutputsAtOnce, kPanel), kPanel);
  const auto blocks = [&] { return CeilDiv(in, gradient.height) * CeilDiv(out, gradient.width); };
  // Cutting the tiles into parts changes the bits, so the number of threads has no say in it.
  constexpr int64_t kFewestTiles = 128;
  const int64_t tiles = gradient.tiling.Count();
  const int64_t most_parts =
      std::clamp<int64_t>(tiles / kFewestTiles, 1, CeilDiv(kEnoughTasks, 2 * blocks()));
  const int64_t step = CeilDiv(tiles, most_parts), parts = CeilDiv(tiles, step);
  gradient.depth = EvenStep(step, kTilesAtOnce, 1);
  while (blocks() * parts < pool.num_threads()) {
    if (gradient.width >= 2 * kPanel &&
        (gradient.width > gradient.height || gradient.height < 2 * kLanes)) {
      gradient.width = RoundUp(gradient.width / 2, kPanel);
    } else if (gradient.height >= 2 * kLanes) {
      gradient.height = RoundUp(gradient.height / 2, kLanes);
    } else {
      break;
    }
  }

  const auto partials = Allocate((parts - 1) * size);
  if (!partials) return OutOfMemory();
  float* total = dkernel->typed_data();
  const auto task = [=, blocks = blocks(), across = CeilDiv(out, gradient.width)](int64_t i,
                                                                                  float* scratch) {
    const int64_t part = i / blocks, block = i % blocks;
    gradient.Run(Piece(part, step, tiles), Piece(block / across, gradient.height, in),
                 Piece(block % across, gradient.width, out),
                 part == 0 ? total : partials.get() + (part - 1) * size, scratch);
  };
  return RunWithScratch(pool, parts * blocks(), (tiles + 4) * kPoints * in * out / 8,
                        gradient.ScratchSize(), task,
                        AddingParts(total, partials, parts - 1, size));
}

auto WithLayoutAndSteps() {
  return WithEnding().Attr<int32_t>("layout").Attr<Steps>("steps").Ret<Floats>();
}

JPRIM_KERNEL(conv_winograd, Convolve<true>, WithLayoutAndSteps());
JPRIM_KERNEL(conv_winograd_input_grad, Convolve<false>, WithLayoutAndSteps());
JPRIM_KERNEL(
    conv_winograd_kernel_grad, KernelGrad,
    WithPool().Arg<Floats>().Arg<Floats>().RemainingArgs().Attr<Steps>("steps").Ret<Floats>());

}  // namespace winograd
}  // namespace jprim
