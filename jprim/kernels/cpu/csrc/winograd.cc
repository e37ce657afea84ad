// 3x3 convolutions and their input's gradient by Winograd's algorithm. The weights are transformed
// in the cache, a block at a time, since they would take four times their own size in memory.
//
// For a tile and an output channel, two sums over the input channels decide whether it stands:
//
//   upper: the square's largest input times the largest tap. The error is in proportion to this.
//   lower: the least of the windows' largest inputs, times the smallest tap. The magnitudes of each
//          result's terms add up to at least this.
//
// The lower sum is far too low for sparse data, so its test must be lenient. The error is kept
// smaller by a second test, that no window's inputs are much weaker than the square's.

#include "winograd.h"

namespace jprim {
namespace winograd {

// The share of the upper sum that the lower must exceed. Sparse layers of trained ResNets just do.
constexpr float kLeastShare = 0x1p-11f;
// The share of the square's largest inputs that each window's must reach, summed over the channels.
constexpr float kLeastWindow = 0x1p-4f;
// The upper sum is scaled by more than the transforms gain, so if it underflows, all products do.
constexpr float kUpperScale = 0x1p12f;
// Above this, what underflows in the transforms is lost in the rounding.
constexpr float kLeastLower = 0x1p-100f;

JPRIM_INLINE Ints Stands(Vec lower, Vec upper) {
  return (upper == 0) | (lower > AtLeast(upper * (kLeastShare / kUpperScale), Splat(kLeastLower)));
}

// The largest in each window along a line.
JPRIM_INLINE std::array<Ints, kTile> Peaks(const std::array<Ints, kSide>& d) {
  const Ints early = Larger(d[1], d[2]), late = Larger(d[3], d[4]);
  return {Larger(d[0], early), Larger(early, d[3]), Larger(d[2], late), Larger(late, d[5])};
}

// The largest inputs of each window and of the whole square, summed over the channels.
struct Strengths {
  bool AreEven(const Square<kTile>& own) const {
    bool are_even = true;
    for (int i = 0; i < kTile * kTile; ++i)
      are_even &= own[i] < 0 || Across(windows[i] - square * kLeastWindow, std::plus()) >= 0;
    return are_even;
  }

  Vec windows[kTile * kTile], square;
};

// Transforms `count` channels of the square of `x` that makes the pixels `own`, into a row of each
// matrix.
void TransformInputs(const Square<kTile>& own, const Square<kSide>& pixels, RowsOf<const float> x,
                     int64_t count, Stack into, int64_t offset, Strengths& strengths) {
  const auto rows = RowsAt(pixels, x);
  ForEachVector(0, count, [&, later = kTile * x.stride](auto at) JPRIM_BODY {
    const Full place{offset + at.offset};
    std::array<Ints, kSide> peaks[kTile];
    BothWays<kSide, kSide, FromInputs>(
        [&](int i) JPRIM_BODY {
          at.Prefetch(rows[i] + later);
          return at.Load(rows[i]);
        },
        [&](int point, Vec value) JPRIM_BODY { place.Store(into[point], value); },
        [&](int j, const Line<kSide>& column) JPRIM_BODY {
          std::array<Ints, kSide> magnitudes;
#pragma GCC unroll 6
          for (int i = 0; i < kSide; ++i) magnitudes[i] = Magnitude(column[i]);
          const auto down = Peaks(magnitudes);
#pragma GCC unroll 4
          for (int i = 0; i < kTile; ++i) peaks[i][j] = down[i];
        });
    Ints largest{}, least = Magnitude(Splat(kInfinity));
#pragma GCC unroll 4
    for (int i = 0; i < kTile; ++i) {
      const auto windows = Peaks(peaks[i]);
      largest = Larger(largest, Larger(windows[0], windows[kTile - 1]));
#pragma GCC unroll 4
      for (int j = 0; j < kTile; ++j) {
        if (own[i * kTile + j] >= 0) least = Smaller(least, windows[j]);
        strengths.windows[i * kTile + j] += (Vec)windows[j];
      }
    }
    strengths.square += (Vec)largest;
    place.Store(into[kUpper], (Vec)largest * kUpperScale);
    place.Store(into[kLower], (Vec)least);
  });
}

// Forward, or going back to the gradient of the input.
struct Convolution {
  static constexpr int64_t kTilesAtOnce = 72;

  bool is_forward;
  Tiling tiling;
  int64_t k, n;
  const float* source;
  float* result;
  // Each is [k, n].
  std::array<Weights, kTaps> taps;
  Epilogue epilogue;
  // The tiles and columns of a task, and the channels that it takes at once.
  int64_t height = 0, width = 0, depth = 0;

  int64_t InputsSize() const { return Stack::Size(height * depth); }
  int64_t ScratchSize() const {
    return CeilDiv(k, depth) * InputsSize() + Stack::Size(height * kPanel) +
           Stack::Size(depth * kPanel) + kTaps * depth * kPanel;
  }

  // The weights at a place in the window, as one float32 panel.
  const float* PanelAt(int place, Range channels, Range columns, float* room) const {
    // Going back, the window is turned round.
    const Weights tap = taps[is_forward ? place : kTaps - 1 - place];
    return static_cast<const float*>(
        tap.From(channels.begin, columns.begin).AsPanels(channels.size, columns.size, room).data);
  }

  void TransformWeights(Range channels, Range columns, float* room, Stack into) const {
    const float* panels[kTaps];
    for (int i = 0; i < kTaps; ++i)
      panels[i] = PanelAt(i, channels, columns, room + i * depth * kPanel);
    for (int64_t row = 0; row < channels.size; ++row) {
      for (int64_t column = 0; column < columns.size; column += kLanes) {
        const Full at{row * kPanel + column};
        Ints largest{}, smallest = Magnitude(Splat(kInfinity));
        BothWays<kWindow, kSide, FromTaps>(
            [&](int i) JPRIM_BODY {
              at.Prefetch(panels[i] + 16 * kPanel);
              const Vec tap = at.Load(panels[i]);
              largest = Larger(largest, Magnitude(tap));
              smallest = Smaller(smallest, Magnitude(tap));
              return tap;
            },
            [&](int point, Vec value) JPRIM_BODY { at.Store(into[point], value); });
        at.Store(into[kUpper], (Vec)largest);
        at.Store(into[kLower], (Vec)smallest);
      }
    }
  }

  static bool AllStand(Stack sums, int64_t offset, int64_t columns) {
    Ints fails{};
    ForEachVector(0, columns, [&](auto at) JPRIM_BODY {
      fails |= ~Stands(at.Load(sums[kLower] + offset), at.Load(sums[kUpper] + offset));
    });
    return !Any(fails);
  }

  // Returns whether the sums are finite. A short epilogue is applied on the way.
  bool StoreOutputs(Stack sums, int64_t offset, const Square<kTile>& pixels, Range columns) const {
    Ints largest{};
    ForEachVector(0, columns.size, [&, first = result + columns.begin, n = n](auto at) JPRIM_BODY {
      const auto store = [&](auto end) JPRIM_BODY {
        BothWays<kSide, kTile, ToOutputs>([&](int point)
                                              JPRIM_BODY { return at.Load(sums[point] + offset); },
                                          [&](int i, Vec value) JPRIM_BODY {
                                            if (pixels[i] < 0) return;
                                            float* row = first + pixels[i] * n;
                                            largest = Larger(largest, Magnitude(value));
                                            at.Prefetch(row + kTile * n);
                                            at.Store(row, end(value, row));
                                          });
      };
      if (epilogue.IsShort())
        return store([&, end = epilogue.InRegisters(at, columns.begin)](Vec sum, const float* row)
                         JPRIM_BODY {
                           epilogue.Prefetch(row + kTile * n);
                           return end(sum, row);
                         });
      store([](Vec sum, const float*) JPRIM_BODY { return sum; });
    });
    return IsFinite(largest);
  }

  void ApplyEpilogue(const Square<kTile>& pixels, Range columns) const {
    const int64_t length =
        std::count_if(&pixels[0], &pixels[kTile], [](int64_t pixel) { return pixel >= 0; });
    for (int row = 0; row < kTile && pixels[row * kTile] >= 0; ++row)
      epilogue.Apply({pixels[row * kTile], length}, columns);
  }

  void SumDirectly(const int64_t* tiles, int64_t count, Range columns, float* room) const {
    int64_t own[kTilesAtOnce * kTile * kTile], other[kTilesAtOnce * kTile * kTile];
    const RowsOf<float> sums{result + columns.begin, n, own};
    int64_t pairs = 0;
    for (int64_t i = 0; i < count; ++i) {
      for (const int64_t pixel : tiling.Own(tiles[i])) {
        if (pixel >= 0) own[pairs++] = pixel;
      }
    }
    FillRows(sums, pairs, columns.size);
    for (int place = 0; place < kTaps; ++place) {
      pairs = 0;
      for (int64_t i = 0; i < count; ++i) {
        tiling.ForEachPair(tiles[i], place, [&](int64_t pixel, int64_t partner) JPRIM_BODY {
          own[pairs] = pixel, other[pairs++] = partner;
        });
      }
      for (int64_t block = 0; block * depth < k; ++block) {
        const Range channels = Piece(block, depth, k);
        Multiply({pairs, columns.size, channels.size, Factor{{source + channels.begin, k, other}},
                  Factor{{PanelAt(place, channels, columns, room), kPanel}}, sums, true});
      }
    }
    for (int64_t i = 0; i < count && epilogue.IsShort(); ++i)
      ApplyEpilogue(tiling.Own(tiles[i]), columns);
  }

  void Run(Range tiles, Range all_columns, float* scratch) const {
    const int64_t blocks = CeilDiv(k, depth);
    const auto inputs = [&](int64_t block) {
      return Stack(scratch + block * InputsSize(), height * depth);
    };
    const Stack sums(scratch + blocks * InputsSize(), height * kPanel),
        weights(sums.End(), depth * kPanel);
    Square<kTile> own[kTilesAtOnce];
    bool is_even[kTilesAtOnce];
    for (int64_t i = 0; i < tiles.size; ++i) {
      Strengths strengths{};
      own[i] = tiling.Own(tiles.begin + i);
      const auto other = tiling.Other(tiles.begin + i);
      for (int64_t block = 0; block < blocks; ++block) {
        const Range channels = Piece(block, depth, k);
        TransformInputs(own[i], other, {source + channels.begin, k}, channels.size, inputs(block),
                        i * depth, strengths);
      }
      is_even[i] = strengths.AreEven(own[i]);
    }
    bool stands[kTilesAtOnce];
    // Finds the tiles that stand, and returns whether any does. Makes their sums too, if asked.
    const auto multiply = [&](Range columns, bool makes_sums) {
      for (int64_t block = 0; block < blocks; ++block) {
        const Range channels = Piece(block, depth, k);
        TransformWeights(channels, columns, weights.End(), weights);
        for (int matrix = makes_sums ? 0 : kPoints; matrix < kMatrices; ++matrix) {
          MultiplyPanels({tiles.size,
                          columns.size,
                          channels.size,
                          {{inputs(block)[matrix], depth}},
                          Weights::Panels(weights[matrix], weights.stride),
                          {sums[matrix], kPanel},
                          block > 0});
        }
      }
      for (int64_t i = 0; i < tiles.size; ++i)
        stands[i] = is_even[i] && AllStand(sums, i * kPanel, columns.size);
      return std::count(stands, stands + tiles.size, true) > 0;
    };
    bool any_stood = true;
    for (int64_t panel = 0; panel * kPanel < all_columns.size; ++panel) {
      const Range columns = PieceOf(all_columns, panel, kPanel);
      // Where no tile of one panel stood, as with a masked kernel, none of the next is likely to.
      any_stood = (any_stood || multiply(columns, false)) && multiply(columns, true);
      int64_t others[kTilesAtOnce], count = 0;
      for (int64_t i = 0; i < tiles.size; ++i) {
        if (!stands[i] || !StoreOutputs(sums, i * kPanel, own[i], columns))
          others[count++] = tiles.begin + i;
      }
      if (count > 0) SumDirectly(others, count, columns, weights.End());
    }
    for (int64_t i = 0; i < tiles.size && epilogue.IsLong(); ++i)
      ApplyEpilogue(own[i], all_columns);
  }
};

// The weights are [9 * in, out]. Going back they lie in rows, and `source` is the output's
// gradient.
template <bool kForward>
ffi::Future Convolve(ffi::ThreadPool pool, Floats source, ffi::AnyBuffer kernel, Floats scale,
                     Floats bias, Floats second_scale, Floats second_bias, Floats residual,
                     EpilogueOptions options, int32_t layout, Steps steps, FloatsOut result) {
  static constexpr int64_t kSizes[] = {1, kWindow, kWindow};
  const Steps window(kSizes, 3);
  const Epilogue epilogue(scale, bias, second_scale, second_bias, residual, options, *result);
  JPRIM_REQUIRE(epilogue.fits && Stencil::Fits(source, window, *result, steps));
  const Stencil stencil(*result, window, source, steps, kForward);
  const int64_t k = AxisFromEnd(source, 0), n = AxisFromEnd(*result, 0);
  const int64_t in = kForward ? k : n, out = kForward ? n : k;
  const auto weights = Weights::In(kernel, layout, kTaps * in, out);
  JPRIM_REQUIRE(Tiling::Fits(stencil) && weights && weights->Takes(0));
  JPRIM_REQUIRE(kForward || layout == Weights::kRows);

  Convolution conv{kForward, Tiling(stencil), k, n, source.typed_data(), result->typed_data(),
                   {},       epilogue};
  for (int tap = 0; tap < kTaps; ++tap) {
    conv.taps[tap] = weights->From(tap * in, 0);
    if (!kForward) conv.taps[tap].layout = Weights::kColumns;
  }
  constexpr int64_t kChannelsAtOnce = kPanel > 16 ? 64 : 128;
  const int64_t tiles = conv.tiling.Count(), threads = Threads(pool);
  conv.depth = EvenStep(k, kChannelsAtOnce, kLanes);
  conv.height = EvenStep(tiles, Convolution::kTilesAtOnce, kTileRows);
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

auto WithLayoutAndSteps() {
  return WithEpilogue().Attr<int32_t>("layout").Attr<Steps>("steps").Ret<Floats>();
}

JPRIM_KERNEL(conv_winograd, Convolve<true>, WithLayoutAndSteps());
JPRIM_KERNEL(conv_winograd_input_grad, Convolve<false>, WithLayoutAndSteps());

}  // namespace winograd
}  // namespace jprim
