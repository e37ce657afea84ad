// The microkernel: a few rows of the left operand meet a panel in a tile of sums, which stays in
// registers.
#pragma once

#include "decoding.h"
#include "product.h"

namespace jprim {

// What a tile prefetches, and how many bytes it moves on at each step. A tile that decodes its own
// weights prefetches those that lie `step` bytes on.
struct Ahead {
  const char* at;
  int64_t step;
};

template <typename A>
struct Tile {
  using Real = typename A::Real;

  JPRIM_INLINE Tile(const ProductOf<Real, typename A::Unit>& p, int64_t first, int64_t rows)
      : rows(rows),
        a_step(p.a.transposed ? p.a.stored.stride : 1),
        steps(p.k / A::kInputs),
        rounded_rows(p.rounded_rows ? p.rounded_rows + first : nullptr),
        accumulates(p.accumulates),
        epilogue(p.epilogue),
        column(p.column) {
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
      const int64_t row = first + std::min<int64_t>(i, rows - 1);
      a[i] = p.a.transposed ? p.a.stored.data + row : p.a.stored[row];
      c[i] = p.c[row];
    }
  }

  // A tile may be higher than its rows. It then repeats the last, and does not store the repeats.
  int64_t rows;
  const typename A::Unit* a[kTileRows];
  // The units from one step of a row to the next.
  int64_t a_step, steps;
  const RoundedRow* rounded_rows;
  Real* c[kTileRows];
  bool accumulates;
  // A short one, or null. The rows of c start at `column` of its y.
  const Epilogue* epilogue;
  int64_t column;
};

// Tiles come in heights that are multiples of this. Each takes time to compile.
template <typename A>
constexpr int kHeightStep = std::is_same_v<A, InFloats> ? 2 : kTileRows / 2;

// Makes the `count` floats of each row from `first` on. With few rows, the sums take turns among
// kPhases sets of registers, so that each has the time to finish.
template <typename Decoder, int kRows, int kVectors, int kPhases = 1>
__attribute__((noinline)) void RunTile(const Tile<typename Decoder::Arithmetic>& tile, Decoder b,
                                       int64_t first, int64_t count, Ahead ahead) {
  using A = typename Decoder::Arithmetic;
  using Sums = typename A::Sums;
  constexpr bool kIsDecoded = Decoder::kSteps == 1;
  Sums sums[kPhases][kRows][kVectors] = {};
  const int64_t a_step = kIsDecoded ? tile.a_step : 1;
  int64_t place = 0;
  const auto add = [&](int step) JPRIM_BODY {
    Sums weights[kVectors];
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) weights[v] = b.Load(step, v);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const auto unit = tile.a[i][place + step];
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) A::Add(sums[step % kPhases][i][v], unit, weights[v]);
    }
  };
  const auto row = [&](int i) JPRIM_BODY { return reinterpret_cast<float*>(tile.c[i]) + first; };

  if constexpr (kIsDecoded) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      __builtin_prefetch(row(i), 1), __builtin_prefetch(row(i) + count - 1, 1);
      if (tile.epilogue) tile.epilogue->Prefetch(row(i));
    }
  } else {
    for (; place + Decoder::kSteps <= tile.steps; place += Decoder::kSteps) {
      constexpr int kLines = CeilDiv(kPanel * sizeof *b.at, 64);
#pragma GCC unroll 24
      for (int i = 0; i < Decoder::kRows * kLines; ++i) {
        const char* line = reinterpret_cast<const char*>(b.at + i / kLines * b.stride);
        __builtin_prefetch(line + i % kLines * 64 + ahead.step);
      }
#pragma GCC unroll 32
      for (int step = 0; step < Decoder::kSteps; ++step) add(step);
      b.Advance(Decoder::kSteps);
    }
  }
  if constexpr (Decoder::kSteps <= 4) {
// Unrolled on ARM, clang loads so far ahead that it spills the sums.
#if defined(__aarch64__)
#pragma GCC unroll 1
#else
#pragma GCC unroll 2
#endif
    for (int64_t left = tile.steps - place; left > 0; --left) {
      if (kIsDecoded) __builtin_prefetch(ahead.at, 0, 2);
      add(0);
      b.Advance(1), place += a_step, ahead.at += ahead.step;
    }
  }

  const auto finish = [&, accumulates = tile.accumulates, rows = tile.rows](auto at, int v)
                          JPRIM_BODY {
                            const auto store = [&](auto end) JPRIM_BODY {
#pragma GCC unroll 8
                              for (int i = 0; i < kRows; ++i) {
                                if (i > (kIsDecoded ? kRows - kHeightStep<A> : 0) && i >= rows)
                                  break;
                                Sums sum = sums[0][i][v];
#pragma GCC unroll 4
                                for (int phase = 1; phase < kPhases; ++phase)
                                  sum += sums[phase][i][v];
                                auto total = A::Total(sum, tile.rounded_rows, i);
                                if (accumulates) total += (decltype(total))at.Load(row(i));
                                at.Store(row(i), end((Vec)total, row(i)));
                              }
                            };
                            if constexpr (kIsDecoded && std::is_same_v<A, InFloats>) {
                              if (tile.epilogue)
                                return store(tile.epilogue->InRegisters(at, tile.column + first));
                            }
                            store([](Vec sum, const float*) JPRIM_BODY { return sum; });
                          };
#pragma GCC unroll 3
  for (int v = 0; v < kVectors - 1; ++v) finish(Full{v * kLanes}, v);
  constexpr int kLast = (kVectors - 1) * kLanes;
  if (!kIsDecoded || count == kVectors * kLanes) return finish(Full{kLast}, kVectors - 1);
  finish(Tail{kLast, static_cast<int>(count) - kLast}, kVectors - 1);
}

// The tile on a decoded panel that has so many rows and floats.
template <typename A, int kRows = kTileRows, int kVectors = kTileVectors>
JPRIM_INLINE auto TileOfSize(int64_t rows, int64_t floats) -> decltype(&RunTile<Decoded<A>, 1, 1>) {
  if constexpr (kRows > kHeightStep<A> && kVectors == kTileVectors) {
    if (rows <= kRows - kHeightStep<A>) return TileOfSize<A, kRows - kHeightStep<A>>(rows, floats);
  }
  if constexpr (kVectors > 1) {
    if (floats <= (kVectors - 1) * kLanes) return TileOfSize<A, kRows, kVectors - 1>(rows, floats);
  }
  return RunTile<Decoded<A>, kRows, kVectors>;
}

}  // namespace jprim
