// The gradient of a 3x3 convolution's kernel, as a direct sum that passes over the zeros of one
// operand, x or dy. After a ReLU there may be so many that this beats Winograd's algorithm.
#pragma once

#include "winograd.h"

namespace jprim {
namespace winograd {

struct SparseSum {
  // The squares of so many tiles stay in the first-level cache, a vector of channels at a time.
  static constexpr int64_t kTilesAtOnce = 24576 / (kPoints * sizeof(Vec));
  static constexpr int64_t kMostTerms = kTilesAtOnce * kTile * kTile;
  // A block has at most so many channels each way: a bit for each.
  static constexpr int64_t kMostChannels = 64;

  // The sparse operand is its own side.
  Tiling tiling;
  RowsOf<const float> sparse, dense;
  bool is_x_sparse;

  // Sets a block of the gradient: some of the sparse operand's `channels`, with a bit in `chosen`
  // for each, by the dense one's `columns`.
  void Run(Range all_tiles, Range channels, uint64_t chosen, Range columns, float* dkernel) const {
    static thread_local Workspace own_space;
    // Where GCC knows that an address is the thread's own, it looks it up again inside loops.
    Workspace* volatile space = &own_space;
    float *squares = space->squares, *totals = space->totals;
    const RowsOf<Term> terms{space->terms, kMostTerms};
    const auto total = [&](int64_t vector, int channel) {
      return totals + (vector * channels.size + channel) * kTaps * kLanes;
    };
    const auto lanes = [&](int64_t vector) {
      const Range piece = PieceOf(columns, vector, kLanes);
      return Tail{piece.begin, static_cast<int>(piece.size)};
    };
    for (int64_t vector = 0; vector * kLanes < columns.size; ++vector)
      ForEachBit(chosen, [&](int i) { std::fill_n(total(vector, i), kTaps * kLanes, 0.0f); });
    for (int64_t block = 0; block * kTilesAtOnce < all_tiles.size; ++block) {
      const Range tiles = PieceOf(all_tiles, block, kTilesAtOnce);
      int counts[kMostChannels] = {};
      ListNonzeros(tiles, channels, chosen, terms, counts);
      Square<kSide> pixels[kTilesAtOnce];
      for (int64_t i = 0; i < tiles.size; ++i) pixels[i] = tiling.Other(tiles.begin + i);
      for (int64_t vector = 0; vector * kLanes < columns.size; ++vector) {
        const Tail at = lanes(vector);
        const bool is_finite = at.count == kLanes
                                   ? Gather(pixels, tiles.size, Full{at.offset}, squares)
                                   : Gather(pixels, tiles.size, at, squares);
        ForEachBit(chosen, [&](int channel) JPRIM_BODY {
          float* row = total(vector, channel);
          // With an infinity about, a zero in the data counts, and one in the padding does not.
          if (!is_finite || !AddTerms(terms[channel], counts[channel], squares, row))
            AddPairs(tiles, channels.begin + channel, at, row);
        });
      }
    }
    ForEachBit(chosen, [&](int channel) {
      for (int place = 0; place < kTaps; ++place) {
        for (int64_t vector = 0; vector * kLanes < columns.size; ++vector) {
          const Vec sums = Full{place * kLanes}.Load(total(vector, channel));
          Store(sums, place, channels.begin + channel, lanes(vector), dkernel);
        }
      }
    });
  }

 private:
  // A nonzero element, and where its window starts among the gathered squares.
  struct Term {
    float value;
    int32_t window;
  };

  struct alignas(64) Workspace {
    float squares[kTilesAtOnce * kPoints * kLanes];
    float totals[kMostChannels * kMostChannels * kTaps];
    Term terms[kMostChannels * kMostTerms];
  };

  void ListNonzeros(Range tiles, Range channels, uint64_t chosen, RowsOf<Term> terms,
                    int* counts) const {
    for (int32_t i = 0; i < tiles.size; ++i) {
      const auto own = tiling.Own(tiles.begin + i);
      for (int pixel = 0; pixel < kTile * kTile; ++pixel) {
        if (own[pixel] < 0) continue;
        const float* row = sparse.data + own[pixel] * sparse.stride + channels.begin;
        uint64_t nonzeros = 0;
        ForEachVector(0, channels.size, [&](auto at) JPRIM_BODY {
          at.Prefetch(row + kTile * sparse.stride);
          nonzeros |= uint64_t{LanesWhere(at.Load(row) != 0)} << at.offset;
        });
        const int32_t window = (i * kPoints + pixel / kTile * kSide + pixel % kTile) * kLanes;
        ForEachBit(nonzeros & chosen, [&](int channel) JPRIM_BODY {
          terms[channel][counts[channel]++] = {row[channel], window};
        });
      }
    }
  }

  // Copies a vector of each pixel of the squares. Returns whether they are finite.
  template <typename Position>
  bool Gather(const Square<kSide>* pixels, int64_t count, Position at, float* squares) const {
    const RowsOf<const float> image = dense;
    Ints largest{};
    for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 6
      for (const int64_t pixel : pixels[i]) {
        const float* row = image.data + pixel * image.stride;
        const Vec values = pixel < 0 ? Vec{} : at.Load(row);
        largest = Larger(largest, Magnitude(values));
        Full{0}.Store(std::exchange(squares, squares + kLanes), values);
      }
    }
    return IsFinite(largest);
  }

  // Adds to a vector of `totals` for each place in the window, if the sums are finite.
  static JPRIM_INLINE bool AddTerms(const Term* terms, int count, const float* squares,
                                    float* totals) {
    Vec sums[kTaps] = {}, all{};
    for (const Term* term = terms; term < terms + count; ++term) {
      const float* window = squares + term->window;
      // Intel's processors split a multiply-add in two if its address has an index.
      asm("" : "+r"(window));
#pragma GCC unroll 9
      for (int place = 0; place < kTaps; ++place) {
        const Full at{(place / kWindow * kSide + place % kWindow) * kLanes};
        sums[place] += term->value * at.Load(window);
      }
    }
#pragma GCC unroll 9
    for (int place = 0; place < kTaps; ++place) all += sums[place];
    if (!IsFinite(Magnitude(all))) return false;
#pragma GCC unroll 9
    for (int place = 0; place < kTaps; ++place) Full{place * kLanes}.AddShared(totals, sums[place]);
    return true;
  }

  __attribute__((noinline)) void AddPairs(Range tiles, int64_t channel, Tail at,
                                          float* totals) const {
    for (int64_t tile = tiles.begin; tile < tiles.begin + tiles.size; ++tile) {
      for (int place = 0; place < kTaps; ++place) {
        Vec sum{};
        tiling.ForEachPair(tile, place, [&](int64_t own, int64_t other) JPRIM_BODY {
          sum += sparse[own][channel] * at.Load(dense[other]);
        });
        Full{place * kLanes}.AddShared(totals, sum);
      }
    }
  }

  JPRIM_INLINE void Store(Vec sums, int place, int64_t channel, Tail at, float* dkernel) const {
    if (is_x_sparse) {
      // Seen from x, the window is turned round.
      float* row = dkernel + ((kTaps - 1 - place) * sparse.stride + channel) * dense.stride;
      return at.count == kLanes ? Full{at.offset}.Store(row, sums) : at.Store(row, sums);
    }
    for (int lane = 0; lane < at.count; ++lane)
      dkernel[(place * dense.stride + at.offset + lane) * sparse.stride + channel] = sums[lane];
  }
};

}  // namespace winograd
}  // namespace jprim
