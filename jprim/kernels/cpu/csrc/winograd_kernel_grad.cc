// The gradient of a 3x3 convolution's kernel, by Winograd's algorithm.
//
// For a pair of channels, each tile adds an error in proportion to its peak of x times its peak of
// dy. A tap's result stands if the magnitudes of its terms add up to a fair share of the norm of
// those products. Nearly always the result is itself that large. Failing that, its first few terms
// are. Otherwise it is summed directly.

#include <cmath>

#include "column_sums.h"
#include "sparse_sum.h"

namespace jprim {
namespace winograd {

constexpr float kShareOfNorm = 0x1p-7f;
// A peak is scaled, and counts as at least kLeastPeak, so that no product of squares underflows.
constexpr float kPeakScale = 0x1p12f, kLeastPeak = 0x1p-31f;

JPRIM_INLINE Vec SquaredPeak(Ints largest) {
  const Vec peak = AtLeast((Vec)largest * kPeakScale, Splat(kLeastPeak));
  return largest == 0 ? Vec{} : peak * peak;
}

// A word has a bit for each of so many tiles.
constexpr int64_t kTilesInWord = 32;
constexpr int64_t kChannelsAtOnce = SparseSum::kMostChannels;

// The tiles are cut into parts, and each has its own sum. Cutting them changes the bits, so the
// number of threads has no say in it.
struct Parts {
  Parts(int64_t tiles, int64_t blocks) : tiles(tiles) {
    constexpr int64_t kFewestTiles = 128;
    step = CeilDiv(tiles,
                   std::clamp<int64_t>(tiles / kFewestTiles, 1, CeilDiv(kEnoughTasks, 2 * blocks)));
    step = RoundUp(step, kTilesInWord);
    count = CeilDiv(tiles, step);
  }
  Range operator[](int64_t part) const { return Piece(part, step, tiles); }

  int64_t tiles, step, count;
};

struct KernelGradient {
  Tiling tiling;
  int64_t in, out;
  const float *x, *dy;
  // The tiles where a channel is not all zeros, with a row for each word.
  RowsOf<uint32_t> x_active{}, dy_active{};
  // The sizes of a task's block of the kernel, and the tiles that it takes at once.
  int64_t height = 0, width = 0, depth = 0;

  int64_t ScratchSize() const {
    return Stack::Size(depth * height) + Stack::Size(depth * width) + Stack::Size(height * width);
  }

  // Transforms a square for `count` channels. `place(at)` says where they go in each matrix.
  template <size_t kSize, Line<kSide> (*kTransform)(const Line<kSize>&), typename Place>
  static void Transform(const Square<kSize>& pixels, RowsOf<const float> image, int64_t count,
                        Stack into, int64_t tile, uint32_t* active, Place place) {
    const auto rows = RowsAt(pixels, image);
    ForEachVector(0, count, [&, later = kTile * image.stride](auto at) JPRIM_BODY {
      const Full there{place(at.offset)};
      Ints largest{};
      BothWays<kSize, kSide, kTransform>(
          [&](int i) JPRIM_BODY {
            at.Prefetch(rows[i] + later);
            const Vec value = at.Load(rows[i]);
            largest = Larger(largest, Magnitude(value));
            return value;
          },
          [&](int point, Vec value) JPRIM_BODY { there.Store(into[point], value); });
      there.Store(into[kUpper], SquaredPeak(largest));
      if (!active) return;
      const int bit = tile % kTilesInWord;
      at.Store(active, (bit > 0 ? at.Load(active) : Bits{}) | ((Bits)(largest != 0) & 1u << bit));
    });
  }

  // Sets a block of `dkernel`, and of `norms`, which is [in, out] and holds their squares.
  void Run(Range all_tiles, Range channels, Range columns, float* dkernel, float* norms,
           float* scratch) const {
    const Stack inputs(scratch, depth * height), outputs(inputs.End(), depth * width),
        sums(outputs.End(), height * width);
    for (int64_t block = 0; block * depth < all_tiles.size; ++block) {
      const Range tiles = PieceOf(all_tiles, block, depth);
      for (int64_t i = 0, tile = tiles.begin; i < tiles.size; ++i, ++tile) {
        // Of the tasks that see the same channels, the first notes where they are active.
        const int64_t word = tile / kTilesInWord;
        Transform<kSide, FromInputs>(tiling.Other(tile), {x + channels.begin, in}, channels.size,
                                     inputs, tile,
                                     columns.begin == 0 ? x_active[word] + channels.begin : nullptr,
                                     [&](int64_t channel) { return i * height + channel; });
        Transform<kTile, FromOutputs>(
            tiling.Own(tile), {dy + columns.begin, out}, columns.size, outputs, tile,
            channels.begin == 0 ? dy_active[word] + columns.begin : nullptr, [&](int64_t column) {
              return (column / kPanel * depth + i) * kPanel + column % kPanel;
            });
      }
      for (int matrix = 0; matrix <= kUpper; ++matrix) {
        MultiplyPanels({channels.size,
                        columns.size,
                        tiles.size,
                        {{inputs[matrix], height}, true},
                        Weights::Panels(outputs[matrix], depth * kPanel),
                        {sums[matrix], width},
                        block > 0});
      }
    }
    for (int64_t i = 0; i < channels.size; ++i) {
      const int64_t offset = (channels.begin + i) * out + columns.begin;
      ForEachVector(0, columns.size,
                    [&, first = dkernel + offset, step = in * out](auto at) JPRIM_BODY {
                      at.Store(norms + offset, at.Load(sums[kUpper] + i * width));
                      BothWays<kSide, kWindow, ToTaps>(
                          [&](int point) JPRIM_BODY { return at.Load(sums[point] + i * width); },
                          [&](int tap, Vec value) JPRIM_BODY {
                            at.Prefetch(first + tap * step + out);
                            at.Store(first + tap * step, value);
                          });
                    });
    }
  }
};

// Finds the results that are in doubt, and sums them directly, one by one or by whole channels.
// Most belong to channels that are seldom active.
class Mending {
 public:
  Mending(const KernelGradient& gradient, const SparseSum& over_x, const SparseSum& over_dy,
          const float* norms, float* dkernel)
      : g_(gradient), over_x_(over_x), over_dy_(over_dy), norms_(norms), dkernel_(dkernel) {}

  void Run(Range channels, Range columns) const {
    uint64_t in_doubt[kChannelsAtOnce][kTaps];
    int64_t in_row[kChannelsAtOnce] = {}, in_column[kChannelsAtOnce] = {};
    for (int64_t i = 0; i < channels.size; ++i) {
      FindDoubts(channels.begin + i, columns, in_doubt[i]);
      for (const uint64_t bits : in_doubt[i]) in_row[i] += __builtin_popcountll(bits);
    }
    uint64_t whole_rows = WorthSumming(channels, in_row, g_.x_active);
    for (int64_t i = 0; i < channels.size; ++i) {
      if (whole_rows >> i & 1) continue;
      for (const uint64_t bits : in_doubt[i]) ForEachBit(bits, [&](int j) { ++in_column[j]; });
    }
    const uint64_t whole_columns = WorthSumming(columns, in_column, g_.dy_active);
    for (int64_t i = 0; i < channels.size; ++i) {
      if (whole_rows >> i & 1) continue;
      int64_t budget = kWorkOfDenseRow * g_.tiling.Count();
      for (int tap = 0; tap < kTaps; ++tap) {
        ForEachBit(in_doubt[i][tap] & ~whole_columns, [&](int j) {
          if (budget >= 0) budget -= MendOne(tap, channels.begin + i, columns.begin + j);
        });
      }
      whole_rows |= uint64_t{budget < 0} << i;
    }
    if (whole_rows != 0)
      over_x_.Run({0, over_x_.tiling.Count()}, channels, whole_rows, columns, dkernel_);
    if (whole_columns != 0)
      over_dy_.Run({0, over_dy_.tiling.Count()}, columns, whole_columns, channels, dkernel_);
  }

 private:
  // For each tile, a sparse sum takes about as long to start as this many results take to mend.
  static constexpr int64_t kWorkOfStart = 4;
  // Likewise, what a channel without zeros would take.
  static constexpr int64_t kWorkOfDenseRow = 4;
  static constexpr float kShare = kShareOfNorm / kPeakScale / kPeakScale;

  void FindDoubts(int64_t channel, Range columns, uint64_t (&in_doubt)[kTaps]) const {
    const int64_t offset = channel * g_.out + columns.begin, step = g_.in * g_.out;
    std::fill_n(in_doubt, kTaps, 0);
    ForEachVector(0, columns.size, [&](auto at) JPRIM_BODY {
      const Vec enough = Sqrt(at.Load(norms_ + offset)) * kShare;
#pragma GCC unroll 9
      for (int tap = 0; tap < kTaps; ++tap) {
        const float* row = dkernel_ + tap * step + offset;
        at.Prefetch(row + kChannelsAtOnce);
        const Vec margin = Abs(at.Load(row)) - enough;
        in_doubt[tap] |= uint64_t{LanesWhere(~((margin >= 0) & (margin < kInfinity)))} << at.offset;
      }
    });
  }

  // A bit for each of the channels that a sparse sum mends sooner.
  uint64_t WorthSumming(Range channels, const int64_t* doubts, RowsOf<uint32_t> active) const {
    uint64_t chosen = 0;
    int64_t saved = 0;
    for (int64_t i = 0; i < channels.size; ++i) {
      int64_t gain = doubts[i];
      for (int64_t word = 0; gain > 0 && word * kTilesInWord < g_.tiling.Count(); ++word)
        gain -= __builtin_popcount(active[word][channels.begin + i]);
      if (gain > 0) chosen |= uint64_t{1} << i, saved += gain;
    }
    return saved > kWorkOfStart * g_.tiling.Count() ? chosen : 0;
  }

  // Sums a result directly, unless its terms prove large enough on the way. Returns how many tiles
  // that took.
  int64_t MendOne(int tap, int64_t channel, int64_t column) const {
    float& result = dkernel_[(tap * g_.in + channel) * g_.out + column];
    const float norm = std::sqrt(norms_[channel * g_.out + column]);
    const float enough = std::isfinite(result) ? norm * kShare : kInfinity;
    float sum = 0, magnitude = 0;
    int64_t tiles = 0;
    for (int64_t word = 0; word * kTilesInWord < g_.tiling.Count(); ++word) {
      const uint32_t in_x = g_.x_active[word][channel], in_dy = g_.dy_active[word][column];
      // An infinity times zero is a term too.
      for (uint32_t bits = norm < kInfinity ? in_x & in_dy : in_x | in_dy; bits != 0;
           bits &= bits - 1) {
        g_.tiling.ForEachPair(word * kTilesInWord + __builtin_ctz(bits), tap,
                              [&](int64_t own, int64_t other) JPRIM_BODY {
                                const float term =
                                    g_.x[other * g_.in + channel] * g_.dy[own * g_.out + column];
                                sum += term, magnitude += std::abs(term);
                              });
        ++tiles;
        if (magnitude > enough) return tiles;
      }
    }
    result = sum;
    return tiles;
  }

  KernelGradient g_;
  SparseSum over_x_, over_dy_;
  const float* norms_;
  float* dkernel_;
};

ffi::Future ByWinograd(ffi::ThreadPool& pool, KernelGradient gradient, SparseSum over_x,
                       SparseSum over_dy, float* dkernel) {
  constexpr int64_t kTilesAtOnce = 64;
  const int64_t in = gradient.in, out = gradient.out, tiles = gradient.tiling.Count();
  gradient.height = EvenStep(in, kChannelsAtOnce, kLanes);
  gradient.width = EvenStep(out, RoundUp(kChannelsAtOnce, kPanel), kPanel);
  const auto blocks = [&] { return CeilDiv(in, gradient.height) * CeilDiv(out, gradient.width); };
  const Parts parts(tiles, blocks());
  gradient.depth = EvenStep(parts.step, kTilesAtOnce, 1);
  while (blocks() * parts.count < Threads(pool)) {
    if (gradient.width >= 2 * kPanel &&
        (gradient.width > gradient.height || gradient.height < 2 * kLanes)) {
      gradient.width = RoundUp(gradient.width / 2, kPanel);
    } else if (gradient.height >= 2 * kLanes) {
      gradient.height = RoundUp(gradient.height / 2, kLanes);
    } else {
      break;
    }
  }

  // Each part has its norms. The first sums straight into the result.
  const int64_t pairs = in * out, size = kTaps * pairs, words = CeilDiv(tiles, kTilesInWord);
  const auto memory = Allocate((parts.count - 1) * size + parts.count * pairs + words * (in + out));
  if (!memory) return OutOfMemory();
  const auto sums = [=](int64_t part) {
    return part == 0 ? dkernel : memory.get() + (part - 1) * size;
  };
  const RowsOf<float> norms{sums(parts.count), pairs};
  gradient.x_active = {reinterpret_cast<uint32_t*>(norms[parts.count]), in};
  gradient.dy_active = {gradient.x_active[words], out};

  const auto task = [=, blocks = blocks(), across = CeilDiv(out, gradient.width)](int64_t i,
                                                                                  float* scratch) {
    const int64_t part = i / blocks, block = i % blocks;
    gradient.Run(parts[part], Piece(block / across, gradient.height, in),
                 Piece(block % across, gradient.width, out), sums(part), norms[part], scratch);
  };
  const Mending mending(gradient, over_x, over_dy, norms[0], dkernel);
  const int64_t rows = RoundUp(CeilDiv(kChannelsAtOnce, parts.count), kLanes);
  const auto finish = [=](int64_t i) {
    const Range channels = Piece(i, rows, in);
    const int64_t first = channels.begin * out, length = channels.size * out;
    for (int64_t part = 1; part < parts.count; ++part) {
      AddInto(norms[0] + first, norms[part] + first, length);
      for (int64_t at = first; at < size; at += pairs)
        AddInto(dkernel + at, sums(part) + at, length);
    }
    for (int64_t block = 0; block * kChannelsAtOnce < out; ++block)
      mending.Run(channels, Piece(block, kChannelsAtOnce, out));
  };
  return RunWithScratch(pool, parts.count * blocks(), (tiles + 4) * kPoints * pairs / 8,
                        gradient.ScratchSize(), task, {CeilDiv(in, rows), finish});
}

ffi::Future BySparseSum(ffi::ThreadPool& pool, SparseSum sum, float* dkernel) {
  const int64_t channels = sum.sparse.stride, columns = sum.dense.stride;
  const int64_t across = CeilDiv(columns, kChannelsAtOnce), size = kTaps * channels * columns;
  const int64_t blocks = CeilDiv(channels, kChannelsAtOnce) * across;
  const Parts parts(sum.tiling.Count(), blocks);
  const auto partials = Allocate((parts.count - 1) * size);
  if (!partials) return OutOfMemory();
  const auto task = [=](int64_t i) {
    const int64_t part = i / blocks, block = i % blocks;
    const Range rows = Piece(block / across, kChannelsAtOnce, channels);
    sum.Run(parts[part], rows, ~uint64_t{0} >> (64 - rows.size),
            Piece(block % across, kChannelsAtOnce, columns),
            part == 0 ? dkernel : partials.get() + (part - 1) * size);
  };
  return RunTasks(pool, parts.count * blocks, task,
                  AddingParts(dkernel, partials, parts.count - 1, size));
}

// About how many of an image's pixels are not zero, in the average channel.
double Nonzeros(const Floats& image) {
  constexpr int kSamples = 32;
  constexpr double kGoldenRatio = 0.618034;
  const int64_t pixels = OuterSize(image, 1), channels = AxisFromEnd(image, 0);
  double count = 0;
  for (int i = 0; i < kSamples; ++i) {
    const int64_t pixel = std::fmod(i * kGoldenRatio, 1) * pixels;
    count += Sum(channels, [row = image.typed_data() + pixel * channels](auto at)
                               JPRIM_BODY { return at.Load(row) != 0 ? Splat(1) : Vec{}; });
  }
  return count / channels / kSamples * pixels;
}

ffi::Future KernelGrad(ffi::ThreadPool pool, Floats dy, Floats x, RunsAfter, Steps steps,
                       FloatsOut dkernel) {
  JPRIM_REQUIRE(Stencil::Fits(x, *dkernel, dy, steps));
  const Stencil forward(dy, *dkernel, x, steps, true), back(x, *dkernel, dy, steps, false);
  const int64_t in = AxisFromEnd(x, 0), out = AxisFromEnd(dy, 0);
  JPRIM_REQUIRE(Tiling::Fits(forward) && AxisFromEnd(*dkernel, 1) == in);

  const RowsOf<const float> x_rows{x.typed_data(), in}, dy_rows{dy.typed_data(), out};
  const SparseSum over_x{Tiling(back), x_rows, dy_rows, true};
  const SparseSum over_dy{Tiling(forward), dy_rows, x_rows, false};
  // In the sparse sum, so many of a channel's pixels take as long as a tile does otherwise.
  constexpr double kNonzerosPerTile = 4;
  const double in_x = Nonzeros(x), in_dy = Nonzeros(dy);
  if (std::min(in_x, in_dy) < kNonzerosPerTile * over_dy.tiling.Count())
    return BySparseSum(pool, in_x <= in_dy ? over_x : over_dy, dkernel->typed_data());
  return ByWinograd(pool, {Tiling(forward), in, out, x_rows.data, dy_rows.data}, over_x, over_dy,
                    dkernel->typed_data());
}

JPRIM_KERNEL(
    conv_winograd_kernel_grad, KernelGrad,
    WithPool().Arg<Floats>().Arg<Floats>().RemainingArgs().Attr<Steps>("steps").Ret<Floats>());

}  // namespace winograd
}  // namespace jprim
