// The tasks of a layer: each makes one block of its result.
#pragma once

#include "weights.h"

namespace jprim {
namespace layers {

constexpr int64_t kBlockRows = 144;

// How a result of [m, n] is cut. That does not change its bits.
struct Blocks {
  Blocks(int64_t m, int64_t n, int64_t k, int64_t threads)
      : m(m),
        n(n),
        rows(EvenStep(m, kBlockRows, kTileRows)),
        columns(EvenStep(n, m <= kFewRows ? 3072 : 384, kPanel)) {
    // Reading a weight takes as long as a few rows' products with it.
    const auto cost = [&] { return (std::min(rows, m) + kFewRows) * columns * (k + 8) / 16; };
    // Streams of weights take equally long, so one for each thread will do.
    const auto is_uneven = [&] {
      return Count() < 4 * threads && (m > kFewRows || Count() % threads != 0);
    };
    while (threads > 1 && is_uneven() && cost() > kElementsPerTask / 4) {
      if (columns >= 2 * kPanel && (columns > rows || rows < 4 * kTileRows)) {
        columns = RoundUp(CeilDiv(columns, 2), kPanel);
      } else if (rows >= 4 * kTileRows) {
        rows = RoundUp(CeilDiv(rows, 2), kTileRows);
      } else {
        break;
      }
    }
  }

  int64_t Count() const { return CeilDiv(m, rows) * CeilDiv(n, columns); }
  // Consecutive tasks share the larger operand.
  std::pair<Range, Range> At(int64_t i) const {
    const int64_t down = CeilDiv(m, rows), across = CeilDiv(n, columns);
    if (n > m) return {Piece(i % down, rows, m), Piece(i / down, columns, n)};
    return {Piece(i / across, rows, m), Piece(i % across, columns, n)};
  }

  int64_t m, n, rows, columns;
};

}  // namespace layers
}  // namespace jprim
