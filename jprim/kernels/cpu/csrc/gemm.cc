// A block of b is packed into panels that stay in the second-level cache. A few rows of a stay in
// the first, and meet each panel in a tile of c that stays in registers.

#include "gemm.h"

namespace jprim {
namespace {

constexpr int64_t kMaxDepth = 384, kMaxColumns = 768;
constexpr int64_t kPackedFloats = kMaxDepth * 144;
// A transposed a is copied this many rows at a time: whole tiles, and whole cache lines.
constexpr int kStrip = 48;

struct alignas(64) Workspace {
  float b[kPackedFloats];
  float a[kMaxDepth * kStrip];
  // Takes the rows of a tile that lie past the end of c.
  float spill[kMaxColumns];
};

constexpr float kZeros[kMaxColumns] = {};

int64_t DepthStep(int64_t k) { return EvenStep(k, kMaxDepth, kLanes); }

int64_t ColumnStep(int64_t n, int64_t k) {
  return EvenStep(n, std::min(kMaxColumns, kPackedFloats / DepthStep(k)), kPanel);
}

struct TileRows {
  const float* a[kTileRows];
  // What the product is added to.
  const float* base[kTileRows];
  float* c[kTileRows];
};

// The next element along a row of a lies kStep floats on. `last` is the tile's last vector.
template <int kStep, int kVectors, typename Position>
JPRIM_INLINE void Tile(const TileRows& rows, const float* panel, int64_t depth, Position last) {
  const int64_t column = last.offset - (kVectors - 1) * kLanes;
  Vec sums[kTileRows][kVectors] = {};
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) last.Prefetch(rows.c[i]);
// Unrolled on ARM, clang loads so far ahead that it spills the sums.
#if defined(__aarch64__)
#pragma GCC unroll 1
#else
#pragma GCC unroll 4
#endif
  for (int64_t p = 0; p < depth; ++p) {
    AddProducts(sums, [&](int i) JPRIM_BODY { return rows.a[i][p * kStep]; }, panel + p * kPanel);
  }
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) {
    const float* base = rows.base[i];
    float* c = rows.c[i];
    const auto finish = [=](auto at, Vec sum) JPRIM_BODY { at.Store(c, at.Load(base) + sum); };
#pragma GCC unroll 3
    for (int v = 0; v < kVectors - 1; ++v) finish(Full{column + v * kLanes}, sums[i][v]);
    finish(last, sums[i][kVectors - 1]);
  }
}

// A tile for the columns that do not fill a panel.
template <int kStep, int kVectors = kTileVectors>
void NarrowTile(const TileRows& rows, const float* panel, int64_t depth, Range columns) {
  constexpr int kBeforeLast = (kVectors - 1) * kLanes;
  const int64_t offset = columns.begin + kBeforeLast;
  const int lanes = columns.size - kBeforeLast;
  if (lanes == kLanes) return Tile<kStep, kVectors>(rows, panel, depth, Full{offset});
  if (lanes > 0) return Tile<kStep, kVectors>(rows, panel, depth, Tail{offset, lanes});
  if constexpr (kVectors > 1) NarrowTile<kStep, kVectors - 1>(rows, panel, depth, columns);
}

// Multiplies rows of a by the packed block of b. It is not inlined, so that tiles get the
// registers.
template <int kStep>
__attribute__((noinline)) void Sweep(const Product& block, Workspace& space) {
  const RowsOf<const float> a = block.a.stored;
  const int64_t m = block.m, n = block.n, depth = block.k;
  for (int64_t first = 0; first < m; first += kTileRows) {
    TileRows rows;
    for (int i = 0; i < kTileRows; ++i) {
      rows.a[i] = a[std::min(first + i, m - 1)];
      rows.c[i] = first + i < m ? block.c[first + i] : space.spill;
      rows.base[i] = block.accumulates ? rows.c[i] : block.bias ? block.bias : kZeros;
    }
    int64_t column = 0, upcoming = first + kTileRows;
    for (; column + kPanel <= n; column += kPanel) {
      if (kStep == 1 && upcoming < std::min(m, first + 2 * kTileRows)) {
        const float* row = a[upcoming++];
        for (int64_t p = 0; p < depth; p += 16) __builtin_prefetch(row + p, 0, 2);
      }
      Tile<kStep, kTileVectors>(rows, space.b + column * depth, depth,
                                Full{column + kPanel - kLanes});
    }
    if (column < n) NarrowTile<kStep>(rows, space.b + column * depth, depth, {column, n - column});
  }
}

// A product whose b fits in the workspace.
void MultiplyBlock(const Product& block, Workspace& space) {
  (block.b.transposed ? PackColumns<float> : PackRows<kPanel, float>)(block.b.stored, block.k,
                                                                      block.n, space.b);
  if (!block.a.transposed) return Sweep<1>(block, space);
  for (int64_t first = 0; first < block.m; first += kStrip) {
    Product strip = block;
    strip.m = std::min<int64_t>(kStrip, block.m - first);
    strip.a = {{space.a, 1}};
    strip.c = block.c.From(first, 0);
    PackRows<kStrip>(block.a.stored.From(0, first), block.k, strip.m, space.a);
    Sweep<kStrip>(strip, space);
  }
}

}  // namespace

void Multiply(const Product& whole) {
  if (whole.m == 0) return;
  static thread_local Workspace space;
  const int64_t depth = DepthStep(whole.k), width = ColumnStep(whole.n, whole.k);
  for (int64_t column = 0; column < whole.n; column += width) {
    // An empty sum still has to set c.
    for (int64_t p = 0; p == 0 || p < whole.k; p += depth) {
      MultiplyBlock({whole.m, std::min(width, whole.n - column), std::min(depth, whole.k - p),
                     whole.a.From(0, p), whole.b.From(p, column), whole.c.From(0, column),
                     whole.accumulates || p > 0, whole.bias ? whole.bias + column : nullptr},
                    space);
    }
  }
}

Tasks::Tasks(const ffi::ThreadPool& pool, int64_t count, int64_t m, int64_t n, int64_t k,
             std::optional<int64_t> terms)
    : pool_(pool),
      count_(count),
      m_(m),
      n_(n),
      k_(k),
      rows_(EvenStep(m, kMaxRows, kTileRows)),
      columns_(ColumnStep(n, k)),
      depth_(std::max<int64_t>(k, 1)) {
  // Each task packs its own operands, which a small block does not repay.
  constexpr int64_t kGoodRows = 192, kNarrowest = 48, kMinDepth = 384, kMaxPartialFloats = 1 << 20;
  const auto cost = [&] {
    const double multiply_adds = 1.0 * rows_ * columns_ * depth_ * terms.value_or(1);
    return multiply_adds / 16 + rows_ * columns_ + (rows_ + columns_) * depth_;
  };
  // Cutting k changes the bits, so the number of threads has no say in it.
  const int64_t most_blocks = count * CeilDiv(m, 2 * kNarrowest) * CeilDiv(n, kNarrowest);
  while (!terms && most_blocks * Parts() < kEnoughTasks && depth_ >= 2 * kMinDepth &&
         2 * Parts() * count * m * n <= kMaxPartialFloats && cost() > kElementsPerTask / 2) {
    depth_ = CeilDiv(depth_, 2);
  }
  const int64_t threads = Threads(pool);
  while (Blocks() * Parts() < std::max<int64_t>(12, 2 * threads) &&
         cost() > kElementsPerTask / (Blocks() * Parts() < threads ? 4 : 1)) {
    if (rows_ < 2 * kGoodRows && columns_ >= 2 * kNarrowest) {
      columns_ = RoundUp(columns_ / 2, kPanel);
    } else if (rows_ >= (Blocks() * Parts() < threads ? kNarrowest : 2 * kGoodRows)) {
      rows_ = RoundUp(rows_ / 2, kTileRows);
    } else {
      break;
    }
  }
}

Tasks::Task Tasks::At(int64_t block, int64_t part) const {
  const int64_t down = CeilDiv(m_, rows_), across = CeilDiv(n_, columns_);
  // Consecutive tasks share their rows of a, and one thread's block of c is far from the next's.
  return {block / across / down, Piece(block / across % down, rows_, m_),
          Piece(block % across, columns_, n_), Piece(part, depth_, k_)};
}

}  // namespace jprim
