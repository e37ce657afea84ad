// A panel stays in the first-level cache while the rows of a pass by, and meanwhile the next one is
// fetched. With few rows nothing is copied: the weights are widened as they stream through.

#include "weights.h"

namespace jprim {
namespace weights {

// What a tile prefetches, and how many bytes it moves on at each step.
struct Ahead {
  const char* at;
  int64_t step;
};

// `p` is one tile. Its sums take turns among kPhases sets of registers, so that each has the time
// to finish. That matters with few rows.
template <int kRows, int kVectors, int kPhases, typename T>
__attribute__((noinline)) void Tile(const WeightProduct& p, Ahead ahead) {
  constexpr int kLines = kRows > kFewRows ? 1 : CeilDiv(kVectors * kLanes * sizeof(T), 64);
  const int64_t a_stride = p.a.stride, a_step = p.a_step, depth = p.k;
  const int64_t b_step = p.b.layout == Weights::kRows ? p.b.stride : kPanel;
  const float* a = p.a.data;
  const T* b = static_cast<const T*>(p.b.data);
  Vec sums[kPhases][kRows][kVectors] = {};
  const auto step = [&](int phase) JPRIM_BODY {
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead.at + 64 * line, 0, 2);
    AddProducts(sums[phase], [&](int i) JPRIM_BODY { return a[i * a_stride]; }, b);
    a += a_step, b += b_step, ahead.at += ahead.step;
  };
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    __builtin_prefetch(p.c.data + i * p.c.stride, 1);
    if (p.epilogue) p.epilogue->Prefetch(p.c.data + i * p.c.stride);
  }
  int64_t k = 0;
  for (; k + kPhases <= depth; k += kPhases) {
#pragma GCC unroll 4
    for (int phase = 0; phase < kPhases; ++phase) step(phase);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) step(0);

  const auto finish = [&, c = p.c, accumulates = p.accumulates](auto at, int v) JPRIM_BODY {
    const auto store = [&](auto end) JPRIM_BODY {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        Vec sum = sums[0][i][v];
#pragma GCC unroll 4
        for (int phase = 1; phase < kPhases; ++phase) sum += sums[phase][i][v];
        float* row = c.data + i * c.stride;
        at.Store(row, end(accumulates ? at.Load(row) + sum : sum, row));
      }
    };
    if constexpr (kPhases == 1 && std::is_same_v<T, float>) {
      if (p.epilogue) return store(p.epilogue->InRegisters(at, p.column));
    }
    store([](Vec sum, const float*) JPRIM_BODY { return sum; });
  };
#pragma GCC unroll 3
  for (int v = 0; v < kVectors - 1; ++v) finish(Full{v * kLanes}, v);
  constexpr int kLast = (kVectors - 1) * kLanes;
  // Only float32 panels may end inside a vector.
  if (!std::is_same_v<T, float> || p.n == kVectors * kLanes)
    return finish(Full{kLast}, kVectors - 1);
  finish(Tail{kLast, static_cast<int>(p.n) - kLast}, kVectors - 1);
}

template <int kRows = kTileRows, int kVectors = kTileVectors>
JPRIM_INLINE void AnyTile(const WeightProduct& p, Ahead ahead) {
  if constexpr (kRows > 1 && kVectors == kTileVectors) {
    if (p.m < kRows) return AnyTile<kRows - 1>(p, ahead);
  }
  if constexpr (kVectors > 1) {
    if (p.n <= (kVectors - 1) * kLanes) return AnyTile<kRows, kVectors - 1>(p, ahead);
  }
  Tile<kRows, kVectors, 1, float>(p, ahead);
}

void MultiplyBlocks(const WeightProduct& whole) {
  constexpr int64_t kColumns = 96;
  alignas(64) static thread_local float room[kBlockDepth * kColumns];
  const int64_t depth = EvenStep(whole.k, kBlockDepth, kLanes);
  const bool is_packed = whole.b.layout == Weights::kPanels;
  const int64_t width = !is_packed ? kColumns : whole.b.type == ffi::F32 ? whole.n : kPanel;
  for (int64_t p = 0; p == 0 || p < whole.k; p += depth) {
    for (int64_t column = 0; column < whole.n; column += width) {
      WeightProduct block = whole;
      block.k = std::min(depth, whole.k - p), block.n = std::min(width, whole.n - column);
      block.a.data += p * whole.a_step, block.c.data += column;
      block.b = whole.b.From(p, column).AsPanels(block.k, block.n, room);
      block.accumulates |= p > 0, block.column += column;
      if (p + depth < whole.k) block.epilogue = nullptr;
      MultiplyPanels(block);
    }
  }
}

// b is whole panels, or rows that are as wide as some.
template <typename T>
void Stream(const WeightProduct& whole, const T* b) {
  // Of a matrix in rows, a few are read side by side.
  constexpr int64_t kStreams = 16, kBytesAhead = 1024;
  const bool is_packed = whole.b.layout == Weights::kPanels;
  const int64_t depth = is_packed ? 8 * kBlockDepth : kStreams;
  const int64_t row_step = is_packed ? kPanel : whole.b.stride, row_bytes = row_step * sizeof(T);
  WeightProduct tile = whole;
  tile.n = kPanel;
  const int64_t panels = whole.n / kPanel, panel_step = is_packed ? whole.b.stride : kPanel;
  for (int64_t p = 0; p == 0 || p < whole.k; p += depth) {
    tile.k = std::min(depth, whole.k - p);
    tile.a.data = whole.a.data + p * whole.a_step;
    tile.accumulates = whole.accumulates || p > 0;
    for (int64_t i = 0; i < panels; ++i) {
      const T* panel = b + p * row_step + i * panel_step;
      tile.b.data = panel;
      tile.c.data = whole.c.data + i * kPanel;
      const Ahead ahead{
          reinterpret_cast<const char*>(panel) + (is_packed ? kBytesAhead : depth * row_bytes),
          row_bytes};
      if (whole.m == 1) Tile<1, kTileVectors, 4, T>(tile, ahead);
      if (whole.m == 2) Tile<2, kTileVectors, 2, T>(tile, ahead);
      if (whole.m == 3) Tile<3, kTileVectors, 1, T>(tile, ahead);
      if (whole.m == 4) Tile<4, kTileVectors, 1, T>(tile, ahead);
    }
  }
}

// b is in columns, and each element of c is the product of two runs.
template <typename T>
void Dots(const WeightProduct& p, const T* b) {
  constexpr int kAtOnce = 4;
  for (int64_t first = 0; first < p.n; first += kAtOnce) {
    const T* columns[kAtOnce];
    for (int j = 0; j < kAtOnce; ++j) columns[j] = b + std::min(first + j, p.n - 1) * p.b.stride;
    for (int64_t i = 0; i < p.m; ++i) {
      Vec sums[kAtOnce] = {};
      ForEachVector(0, p.k, [&, row = p.a[i], later = kAtOnce * p.b.stride](auto at) JPRIM_BODY {
        const Vec a = at.Load(row);
#pragma GCC unroll 4
        for (int j = 0; j < kAtOnce; ++j) {
          at.Prefetch(columns[j] + later);
          sums[j] += a * at.Load(columns[j]);
        }
      });
      float* c = p.c[i] + first;
#pragma GCC unroll 4
      for (int j = 0; j < kAtOnce; ++j) {
        const float sum = Across(sums[j], [](auto x, auto y) JPRIM_BODY { return x + y; });
        if (first + j < p.n) c[j] = p.accumulates ? c[j] + sum : sum;
      }
    }
  }
}

}  // namespace weights

bool Weights::Fit(const ffi::AnyBuffer& buffer, int32_t layout, int64_t k, int64_t n) {
  const ffi::DataType type = buffer.element_type();
  const bool is_known =
      type == ffi::F32 || type == ffi::BF16 || type == ffi::F16 || type == ffi::S8;
  if (layout == kPanels) {
    return is_known && AxisFromEnd(buffer, 0) == kPanel && Size(buffer) == k * RoundUp(n, kPanel);
  }
  return is_known && (layout == kRows || layout == kColumns) && Size(buffer) == k * n;
}

Weights Weights::In(const ffi::AnyBuffer& buffer, int32_t layout, int64_t k, int64_t n) {
  const int64_t stride = layout == kRows ? n : layout == kColumns ? k : k * kPanel;
  return {buffer.untyped_data(), buffer.element_type(), static_cast<Layout>(layout), stride};
}

Weights Weights::AsPanels(int64_t k, int64_t n, float* room) const {
  if (layout == kPanels && type == ffi::F32) return *this;
  At(0, 0, [=, layout = layout, stride = stride](auto* first) {
    using Rows = RowsOf<const ElementOf<decltype(first)>>;
    if (layout == kRows) return PackRows<kPanel>(Rows{first, stride}, k, n, room);
    if (layout == kColumns) return PackColumns(Rows{first, stride}, k, n, room);
    for (int64_t i = 0; i * kPanel < n; ++i) {
      for (Full at{0}; at.offset < k * kPanel; at.offset += kLanes) {
        at.Prefetch(first + (i + 1) * stride);
        at.Store(room + i * k * kPanel, at.Load(first + i * stride));
      }
    }
  });
  return {room, ffi::F32, kPanels, k * kPanel};
}

void MultiplyPanels(const WeightProduct& whole) {
  const int64_t tiles = CeilDiv(whole.m, kTileRows), share = CeilDiv(kPanel * sizeof(float), tiles);
  const float* panel = static_cast<const float*>(whole.b.data);
  WeightProduct tile = whole;
  for (int64_t column = 0; column < whole.n; column += kPanel, panel += whole.b.stride) {
    tile.n = std::min<int64_t>(kPanel, whole.n - column);
    tile.b.data = panel, tile.column = whole.column + column;
    weights::Ahead ahead{reinterpret_cast<const char*>(panel + whole.b.stride), share};
    for (int64_t row = 0; row < whole.m; row += tile.m, ahead.at += share * whole.k) {
      // The last two tiles share their rows evenly, since a low one waits for its own sums.
      const int64_t left = whole.m - row;
      tile.m = left <= kTileRows ? left : std::min<int64_t>(kTileRows, CeilDiv(left, 2));
      tile.a.data = whole.a.data + row * whole.a.stride;
      tile.c.data = whole.c.data + row * whole.c.stride + column;
      weights::AnyTile(tile, ahead);
    }
  }
}

void MultiplyWeights(const WeightProduct& whole) {
  if (whole.m == 0) return;
  if (!whole.has_few_rows) return weights::MultiplyBlocks(whole);
  whole.b.At(0, 0, [&](auto* b) {
    if (whole.b.layout == Weights::kColumns) return weights::Dots(whole, b);
    WeightProduct panels = whole, rest = whole;
    panels.n = whole.n / kPanel * kPanel;
    weights::Stream(panels, b);
    if (panels.n == whole.n) return;
    rest.n -= panels.n, rest.c.data += panels.n, rest.b = whole.b.From(0, panels.n);
    weights::MultiplyBlocks(rest);
  });
}

}  // namespace jprim
