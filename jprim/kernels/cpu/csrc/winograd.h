// Winograd's minimal filtering, F(4, 3), in the nested form of Lavin and Gray (2016). A window of
// 3x3 makes a tile of 4x4 from a square of 6x6 with 36 products, where the direct sum takes 144.
//
// The polynomials are evaluated at 0, ±kA, ±kB and infinity. These lose fewer digits than ±1 and
// ±2.
//
// The transforms mix a square's pixels, and a window's taps. So a result's rounding error follows
// the largest of them, even those that it does not read, and an infinity spreads over the tile. The
// kernels bound that error, and take the direct sum unless the result's own terms dwarf it.
#pragma once

#include "product.h"
#include "stencil.h"

namespace jprim {
namespace winograd {

constexpr int kWindow = 3, kTaps = kWindow * kWindow, kTile = 4, kSide = 6, kPoints = kSide * kSide;
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
// The weights of the finite points in Lagrange's formula.
constexpr float kAtZero = 1 / (kA2 * kB2), kAtA = 0.5f / (kA2 * (kA2 - kB2)),
                kAtB = 0.5f / (kB2 * (kB2 - kA2));

template <size_t N>
using Line = std::array<Vec, N>;

// Each transform works along one axis. The last two are the transposes of the two before.

JPRIM_INLINE Line<6> FromInputs(const Line<6>& d) {
  const Vec even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
  const Vec even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
  return {kA2 * kB2 * d[0] + (even_a - kA2 * d[2]),
          even_a + kA * odd_a,
          even_a - kA * odd_a,
          even_b + kB * odd_b,
          even_b - kB * odd_b,
          kA2 * kB2 * d[1] + (d[5] - (kA2 + kB2) * d[3])};
}

JPRIM_INLINE Line<6> FromTaps(const Line<3>& g) {
  const Vec even_a = g[0] + kA2 * g[2], even_b = g[0] + kB2 * g[2];
  return {g[0], even_a + kA * g[1], even_a - kA * g[1], even_b + kB * g[1], even_b - kB * g[1],
          g[2]};
}

JPRIM_INLINE Line<4> ToOutputs(const Line<6>& m) {
  const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return {kAtZero * m[0] + kAtA * even_a + kAtB * even_b, kAtA * kA * odd_a + kAtB * kB * odd_b,
          kAtA * kA2 * even_a + kAtB * kB2 * even_b,
          kAtA * kA2 * kA * odd_a + (kAtB * kB2 * kB * odd_b + m[5])};
}

JPRIM_INLINE Line<3> ToTaps(const Line<6>& m) {
  const Vec even_a = m[1] + m[2], even_b = m[3] + m[4];
  return {m[0] + even_a + even_b, kA * (m[1] - m[2]) + kB * (m[3] - m[4]),
          kA2 * even_a + (kB2 * even_b + m[5])};
}

JPRIM_INLINE Line<6> FromOutputs(const Line<4>& y) {
  const Vec even_a = kAtA * (y[0] + kA2 * y[2]), odd_a = y[1] + kA2 * y[3];
  const Vec even_b = kAtB * (y[0] + kB2 * y[2]), odd_b = y[1] + kB2 * y[3];
  return {kAtZero * y[0],
          even_a + kAtA * kA * odd_a,
          even_a - kAtA * kA * odd_a,
          even_b + kAtB * kB * odd_b,
          even_b - kAtB * kB * odd_b,
          y[3]};
}

// Transforms a square along both axes. `load(i)` and `store(i, value)` count its places by rows.
// `see(j, column)` is shown what was loaded.
template <size_t kIn, size_t kOut, Line<kOut> (*kTransform)(const Line<kIn>&), typename Load,
          typename Store, typename See = std::nullptr_t>
JPRIM_INLINE void BothWays(Load load, Store store, [[maybe_unused]] See see = nullptr) {
  Line<kIn> half[kOut];
#pragma GCC unroll 1
  for (size_t j = 0; j < kIn; ++j) {
    Line<kIn> column;
#pragma GCC unroll 6
    for (size_t i = 0; i < kIn; ++i) column[i] = load(i * kIn + j);
    if constexpr (!std::is_null_pointer_v<See>) see(j, column);
    const Line<kOut> transformed = kTransform(column);
#pragma GCC unroll 6
    for (size_t i = 0; i < kOut; ++i) half[i][j] = transformed[i];
  }
#pragma GCC unroll 1
  for (size_t i = 0; i < kOut; ++i) {
    const Line<kOut> row = kTransform(half[i]);
#pragma GCC unroll 6
    for (size_t j = 0; j < kOut; ++j) store(i * kOut + j, row[j]);
  }
}

// The bits of |x|. They compare as the numbers do, with NaN above infinity.
JPRIM_INLINE Ints Magnitude(Vec x) { return (Ints)Abs(x); }
JPRIM_INLINE Ints Larger(Ints a, Ints b) { return a > b ? a : b; }
JPRIM_INLINE Ints Smaller(Ints a, Ints b) { return a < b ? a : b; }
JPRIM_INLINE bool IsFinite(Ints magnitude) {
  // One more in the exponent carries into the sign. For a comparison, GCC would use a masked load.
  return !Any((Ints)((Bits)magnitude + (1u << 23)) >> 31);
}

// After the points come two more matrices, of magnitudes. Their products bound a result's error
// from above, and its terms from below.
constexpr int kUpper = kPoints, kLower = kPoints + 1, kMatrices = kPoints + 2;

// Those matrices. They do not start a power of two apart, where they would evict each other.
struct Stack {
  Stack(float* data, int64_t size) : data(data), stride(Stride(size)) {}
  static constexpr int64_t Stride(int64_t size) { return (CeilDiv(size, 16) | 1) * 16; }
  static constexpr int64_t Size(int64_t size) { return kMatrices * Stride(size); }
  float* operator[](int64_t matrix) const { return data + matrix * stride; }
  float* End() const { return (*this)[kMatrices]; }

  float* data;
  int64_t stride;
};

// The pixels of a square of an image, by rows. -1 is outside.
template <int kSize>
using Square = std::array<int64_t, kSize * kSize>;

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

// The tiles of a stencil's own side, counted by rows.
class Tiling {
 public:
  static bool Fits(const Stencil& stencil) {
    const auto is_plain = [](const Stencil::Axis& axis) {
      return axis.taps == kWindow && axis.stride == 1 && axis.dilation == 1;
    };
    return stencil.IsFlat() && is_plain(stencil.axes[1]) && is_plain(stencil.axes[2]);
  }

  explicit Tiling(const Stencil& stencil)
      : rows_(stencil.axes[1]),
        columns_(stencil.axes[2]),
        down_(CeilDiv(rows_.own, kTile)),
        across_(CeilDiv(columns_.own, kTile)),
        count_(stencil.Lines() / rows_.own * down_ * across_) {}

  int64_t Count() const { return count_; }

  // The pixels of a tile, and those of the other side that it is made from.
  Square<kTile> Own(int64_t tile) const {
    return SquareAt<kTile>(CornerOf(tile), rows_.own, columns_.own);
  }
  Square<kSide> Other(int64_t tile) const {
    const auto [image, top, left] = CornerOf(tile);
    return SquareAt<kSide>({image, top - Margin(rows_), left - Margin(columns_)}, rows_.other,
                           columns_.other);
  }

  // Runs `body(own, other)` on each pixel of a tile and its partner at `place` in its window, if
  // both are inside.
  template <typename Body>
  JPRIM_INLINE void ForEachPair(int64_t tile, int place, Body body) const {
    const auto [image, top, left] = CornerOf(tile);
    const int64_t down = place / kWindow - Margin(rows_),
                  right = place % kWindow - Margin(columns_);
    const int64_t bottom = std::min({top + kTile, rows_.own, rows_.other - down});
    const int64_t end = std::min({left + kTile, columns_.own, columns_.other - right});
    for (int64_t y = std::max(top, -down); y < bottom; ++y) {
      const int64_t own = (image * rows_.own + y) * columns_.own;
      const int64_t other = (image * rows_.other + y + down) * columns_.other + right;
      for (int64_t x = std::max(left, -right); x < end; ++x) body(own + x, other + x);
    }
  }

 private:
  struct Corner {
    int64_t image, top, left;
  };

  Corner CornerOf(int64_t tile) const {
    const int64_t line = tile / across_;
    return {line / down_, line % down_ * kTile, tile % across_ * kTile};
  }

  static int64_t Margin(const Stencil::Axis& axis) {
    return axis.forward ? axis.before : kWindow - 1 - axis.before;
  }

  template <int kSize>
  static Square<kSize> SquareAt(Corner corner, int64_t height, int64_t width) {
    const auto [image, top, left] = corner;
    Square<kSize> pixels;
    for (int64_t y = top, i = 0; y < top + kSize; ++y) {
      for (int64_t x = left; x < left + kSize; ++x) {
        const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
        pixels[i++] = is_inside ? (image * height + y) * width + x : -1;
      }
    }
    return pixels;
  }

  Stencil::Axis rows_, columns_;
  int64_t down_, across_, count_;
};

}  // namespace winograd
}  // namespace jprim
