// Cuts a product into blocks that stay in the cache, and those into tiles. A block of the weights
// is decoded into panels, and meanwhile the next is fetched. With few rows nothing is copied: the
// weights are decoded in registers as they stream through.

#include "product.h"

#include "microkernel.h"
#include "rounding.h"

namespace jprim {
namespace product {

// Weights that are not packed are copied in deeper and wider blocks, for the second-level cache.
constexpr int64_t kCopiedDepth = 384, kCopiedFloats = kCopiedDepth * 144;
// A transposed a is copied this many floats across: whole tiles, and whole cache lines.
constexpr int kStrip = 48;
constexpr int64_t kRoundedRows = 144, kRoundedUnits = 72 * (kRoundedInputs / 2 + 16);

struct alignas(64) Workspace {
  float b[kCopiedFloats];
  // A strip of a, or its rounded rows.
  int32_t a[kRoundedUnits];
  RoundedRow rounded_rows[kRoundedRows];
};

Workspace& OwnWorkspace() {
  static thread_local Workspace space;
  return space;
}

template <typename A>
using ProductIn = ProductOf<typename A::Real, typename A::Unit>;

// Runs `body` on each block of a product. An empty sum has one too, since it still sets c.
template <typename A, typename Body>
JPRIM_INLINE void ForEachBlock(const ProductIn<A>& whole, int64_t width, int64_t depth,
                               bool goes_down_first, Body body) {
  const int64_t across = CeilDiv(whole.n, width),
                down = std::max<int64_t>(CeilDiv(whole.k, depth), 1);
  for (int64_t outer = 0; outer < (goes_down_first ? across : down); ++outer) {
    for (int64_t inner = 0; inner < (goes_down_first ? down : across); ++inner) {
      const Range columns = Piece(goes_down_first ? outer : inner, width, whole.n);
      const Range inputs = Piece(goes_down_first ? inner : outer, depth, whole.k);
      ProductIn<A> block = whole;
      block.n = columns.size, block.k = inputs.size;
      block.a = whole.a.From(0, inputs.begin / A::kInputs);
      block.b = whole.b.From(inputs.begin, columns.begin);
      block.c.data += columns.begin, block.column += columns.begin;
      block.accumulates |= inputs.begin > 0;
      if (inputs.begin + inputs.size < whole.k) block.epilogue = nullptr;
      body(block);
    }
  }
}

// Runs the tiles of a block whose b is decoded panels. They share the fetching of `next`.
template <typename A>
void Sweep(const ProductIn<A>& block, Ahead next) {
  const int64_t floats = block.n * kFloatsIn<typename A::Real>, steps = block.k / A::kInputs;
  const int64_t share = CeilDiv(next.step, CeilDiv(block.m, kTileRows));
  for (int64_t first = 0, rows; first < block.m; first += rows, next.at += share * steps) {
    // The last two tiles share their rows evenly, since a low one waits for its own sums.
    const int64_t left = block.m - first;
    rows = left <= kTileRows
               ? left
               : std::min<int64_t>(kTileRows, RoundUp(CeilDiv(left, 2), kHeightStep<A>));
    const Tile<A> tile(block, first, rows);
    Decoded<A> b(block.b);
    for (int64_t i = 0; i * kPanel < floats; ++i, b.at += block.b.stride) {
      if (floats > kPanel && !block.a.transposed && i < std::min(left - rows, rows)) {
        const auto* later = block.a.stored[first + rows + i];
        for (int64_t p = 0; p < steps; p += 64 / sizeof *later) __builtin_prefetch(later + p, 0, 2);
      }
      const int64_t count = std::min<int64_t>(kPanel, floats - i * kPanel);
      TileOfSize<A>(rows, count)(tile, b, i * kPanel, count, {next.at, share});
    }
  }
}

template <typename A>
void SweepStrips(const ProductIn<A>& block, Ahead next) {
  using Unit = typename A::Unit;
  constexpr int kRows = kStrip / kFloatsIn<Unit>;
  float* room = reinterpret_cast<float*>(OwnWorkspace().a);
  for (int64_t first = 0; first < block.m; first += kRows) {
    ProductIn<A> strip = block;
    strip.m = std::min<int64_t>(kRows, block.m - first);
    strip.a = {{reinterpret_cast<const Unit*>(room), kRows}, true};
    strip.c = block.c.From(first, 0);
    PackRows<kStrip>(AsFloats(block.a.stored.From(0, first)), block.k, strip.m * kFloatsIn<Unit>,
                     room);
    Sweep<A>(strip, next);
  }
}

template <typename Decoder, typename A = typename Decoder::Arithmetic>
void InBlocks(const ProductIn<A>& whole) {
  constexpr int kFloats = kFloatsIn<typename A::Real>;
  // Up to this, all of a stays in the cache, and packed weights can be read from end to end.
  constexpr int64_t kSmallLeft = 48 << 10, kMostColumns = 768;
  const bool is_packed = whole.b.layout == Weights::kPanels;
  const int64_t depth = EvenStep(whole.k, is_packed ? Decoder::kDepth : kCopiedDepth, kGroup);
  const int64_t most = is_packed ? kPanel : std::min(kMostColumns, kCopiedFloats / depth);
  const bool goes_down_first = !is_packed || whole.m * whole.k / A::kInputs <= kSmallLeft;
  const int64_t step_bytes = kPanel * A::kInputs * whole.b.ElementSize() / whole.b.InElement();
  float* room = OwnWorkspace().b;
  const auto multiply = [&](ProductIn<A>& block) {
    const Weights next = goes_down_first ? block.b.From(block.k, 0) : block.b.From(0, kPanel);
    block.b = Decode<Decoder>(block.b, block.k, block.n, room);
    const Ahead ahead = is_packed ? Ahead{static_cast<const char*>(next.data), step_bytes}
                                  : Ahead{reinterpret_cast<const char*>(room), 0};
    (block.a.transposed ? SweepStrips<A> : Sweep<A>)(block, ahead);
  };
  const int64_t width = EvenStep(whole.n, most / kFloats, kPanel / kFloats);
  ForEachBlock<A>(whole, width, depth, goes_down_first, multiply);
}

// b is whole panels, or rows that are as wide as some.
template <typename Decoder, typename A = typename Decoder::Arithmetic>
void Stream(const ProductIn<A>& whole) {
  // Of a matrix in rows, a few are read side by side. A higher tile needs more to repay its sums.
  constexpr int64_t kStreams = 16, kDeepStreams = 64, kBytesAhead = 2048;
  constexpr int kPhases = A::kInputs == 1 ? 4 : 2;
  constexpr decltype(&RunTile<Decoder, 1, kTileVectors, kPhases>) kTiles[kFewRows] = {
      RunTile<Decoder, 1, kTileVectors, kPhases>, RunTile<Decoder, 2, kTileVectors, kPhases / 2>,
      RunTile<Decoder, 3, kTileVectors>, RunTile<Decoder, 4, kTileVectors>};
  const bool is_packed = whole.b.layout == Weights::kPanels;
  const int64_t streams = whole.m > kFewRows ? kDeepStreams : kStreams;
  const int64_t depth = !is_packed ? streams : A::kInputs == 1 ? 2048 : Decoder::kDepth;
  const Ahead ahead{nullptr,
                    is_packed ? kBytesAhead : depth * whole.b.stride * whole.b.ElementSize()};
  ForEachBlock<A>(whole, is_packed ? kPanel : whole.n, depth, true, [&](const ProductIn<A>& block) {
    for (int64_t first = 0; first < block.m; first += kTileRows) {
      const Tile<A> tile(block, first, std::min<int64_t>(kTileRows, block.m - first));
      // Beyond a few rows no tile has phases, so a row's sums do not depend on its place.
      auto run = kTiles[std::min(block.m, kFewRows) - 1];
      if constexpr (std::is_same_v<typename Decoder::Element, float>) {
        if (tile.rows > kFewRows) run = RunTile<Decoder, kTileRows, kTileVectors>;
      }
      Decoder b(block.b);
      for (int64_t column = 0; column < block.n; column += kPanel, b.at += kPanel)
        run(tile, b, column, kPanel, ahead);
    }
  });
}

// b is in columns, and each element of c is the product of two runs.
template <typename T>
void Dots(const Product& p) {
  constexpr int kAtOnce = 4;
  for (int64_t first = 0; first < p.n; first += kAtOnce) {
    const T* columns[kAtOnce];
    for (int j = 0; j < kAtOnce; ++j) columns[j] = p.b.As<T>()[std::min(first + j, p.n - 1)];
    for (int64_t i = 0; i < p.m; ++i) {
      Vec sums[kAtOnce] = {};
      ForEachVector(0, p.k,
                    [&, row = p.a.stored[i], later = kAtOnce * p.b.stride](auto at) JPRIM_BODY {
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

template <typename Decoder, typename A = typename Decoder::Arithmetic>
void AsItIs(const ProductIn<A>& whole) {
  constexpr bool kHasWords = std::is_same_v<typename Decoder::Element, int32_t>;
  if (!whole.streams || (kHasWords && whole.k % kGroup != 0)) return InBlocks<Decoder>(whole);
  if constexpr (!kHasWords) {
    if (whole.b.layout == Weights::kColumns) return Dots<typename Decoder::Element>(whole);
  }
  ProductIn<A> panels = whole, rest = whole;
  panels.n = whole.n / kPanel * kPanel;
  if (panels.n > 0) Stream<Decoder>(panels);
  rest.n -= panels.n, rest.c.data += panels.n, rest.b = whole.b.From(0, panels.n);
  if (rest.n > 0) InBlocks<Decoder>(rest);
}

template <typename Decoder, typename A = typename Decoder::Arithmetic>
void Rounded(const Product& whole) {
  Workspace& space = OwnWorkspace();
  ForEachBlock<InFloats>(whole, whole.n, kRoundedInputs, true, [&](const Product& piece) {
    // Rows do not start a power of two apart.
    const int64_t k = RoundUp(piece.k, kGroup), stride = k / A::kInputs + 16;
    const int64_t height =
        EvenStep(piece.m, std::min(kRoundedRows, kRoundedUnits / stride), kTileRows);
    for (int64_t first = 0; first < piece.m; first += height) {
      const RowsOf<const float> x = piece.a.stored.From(first, 0);
      ProductIn<A> block{std::min(height, piece.m - first),
                         piece.n,
                         k,
                         {{space.a, stride}},
                         piece.b,
                         piece.c.From(first, 0),
                         piece.accumulates,
                         piece.streams};
      block.rounded_rows = space.rounded_rows;
      for (int64_t i = 0; i < block.m; ++i)
        space.rounded_rows[i] = Round<A>(x[i], piece.k, piece.bits, space.a + i * stride);
      AsItIs<Decoder>(block);
      for (int64_t i = 0; i < block.m; ++i)
        AddOutliers(x[i], piece.k, space.rounded_rows[i].limit, block.b, block.n, block.c[i]);
    }
  });
}

// A type of weights with an arithmetic.
struct Microkernel {
  ffi::DataType type;
  int64_t in_element;
  // The most that it takes of an integer input, or 0 for floats.
  int32_t bits;
  int32_t extensions;
  void (*multiply)(const Product&);
  Weights (*decode)(const Weights&, int64_t k, int64_t n, float* room);
};

template <typename Decoder>
constexpr Microkernel Row(ffi::DataType type, int32_t extensions = 0) {
  if constexpr (Decoder::Arithmetic::kInputs == 1) {
    return {type, Decoder::kInElement, 0, extensions, AsItIs<Decoder>, Decode<Decoder>};
  } else {
    return {type,       Decoder::kInElement, 32 / Decoder::Arithmetic::kInputs,
            extensions, Rounded<Decoder>,    nullptr};
  }
}

// The first that fits is taken.
constexpr Microkernel kMicrokernels[] = {
    Row<Elements<InFloats, float>>(ffi::F32),
    Row<Elements<InFloats, BFloat16>>(ffi::BF16),
    Row<Elements<InFloats, Float16>>(ffi::F16),
    Row<Elements<InFloats, Int8>>(ffi::S8),
    Row<Words<InFloats, 4>>(ffi::S32),
#if defined(JPRIM_HAS_DOT_PRODUCTS)
    Row<Words<InBytes, 8>>(ffi::S32, kDotProducts),
#endif
#if defined(JPRIM_HAS_DOT_PRODUCTS) && defined(__AVX2__)
    Row<Words<InShorts<true>, 4>>(ffi::S32, kDotProducts),
#endif
    Row<Words<InShorts<false>, 8>>(ffi::S32),
    Row<Words<InShorts<false>, 4>>(ffi::S32),
};

const Microkernel& MicrokernelFor(const Weights& b, int32_t bits) {
  return *std::find_if(
      std::begin(kMicrokernels), std::end(kMicrokernels), [&](const Microkernel& row) {
        return row.type == b.type && row.in_element == b.InElement() &&
               (bits ? row.bits >= bits : !row.bits) && (row.extensions & ~usable_extensions) == 0;
      });
}

}  // namespace product

Weights Weights::AsPanels(int64_t k, int64_t n, float* room) const {
  return product::MicrokernelFor(*this, 0).decode(*this, k, n, room);
}

void Multiply(const Product& whole) {
  if (whole.m == 0 || whole.n == 0) return;
  Product p = whole;
  if (p.epilogue && (!p.epilogue->IsShort() || p.streams || p.bits)) p.epilogue = nullptr;
  product::MicrokernelFor(p.b, p.bits).multiply(p);
  if (whole.epilogue && !p.epilogue) whole.epilogue->Apply(p.c, p.m, {p.column, p.n});
}

void Multiply(const ProductOf<double>& whole) {
  if (whole.m > 0) product::InBlocks<Elements<InDoubles, double>>(whole);
}

void MultiplyPanels(const Product& block) {
  product::Sweep<InFloats>(block,
                           {static_cast<const char*>(block.b.data) + block.b.stride * sizeof(float),
                            kPanel * sizeof(float)});
}

}  // namespace jprim
