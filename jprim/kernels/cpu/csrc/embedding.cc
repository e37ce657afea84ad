// The table is [rows, n], and ids is [count]. An id outside the table has no gradient.

#include <new>

#include "loops.h"
#include "parallel.h"

namespace jprim {
namespace embedding {

using Ids = ffi::Buffer<ffi::S32>;

// The row `padding`, unless that is -1, reads as zeros. An id outside the table reads as NaN.
ffi::Future Embedding(ffi::ThreadPool pool, Ids ids_buffer, Reals table_buffer, int32_t padding,
                      RealsOut y_buffer) {
  const int64_t groups = OuterSize(table_buffer, 2), count = AxisFromEnd(ids_buffer, 0);
  const int64_t rows = AxisFromEnd(table_buffer, 1), n = AxisFromEnd(table_buffer, 0);
  JPRIM_REQUIRE(HaveSize(groups * count, ids_buffer) && HaveSize(groups * count * n, *y_buffer));
  const int32_t* ids = ids_buffer.typed_data();

  return WithElements(std::tie(table_buffer, y_buffer), [&](auto* table, auto* y) {
    return ParallelPieces(
        pool, groups, count, n + kLanes, [=](int64_t group, int64_t begin, int64_t end) {
          for (int64_t i = group * count + begin; i < group * count + end; ++i) {
            const bool is_row = 0 <= ids[i] && ids[i] < rows;
            if (is_row && ids[i] != padding) {
              std::copy_n(table + (group * rows + ids[i]) * n, n, y + i * n);
            } else {
              const float fill = is_row ? 0 : std::numeric_limits<float>::quiet_NaN();
              std::fill_n(y + i * n, n, FromFloat<ElementOf<decltype(y)>>(fill));
            }
          }
        });
  });
}

// Each row of the result is summed by one task, in float32 and in the order of the ids.
ffi::Future EmbeddingGrad(ffi::ThreadPool pool, Reals dy_buffer, Ids ids_buffer, int32_t padding,
                          RealsOut dtable_buffer) {
  const int64_t groups = OuterSize(*dtable_buffer, 2), count = AxisFromEnd(ids_buffer, 0);
  const int64_t rows = AxisFromEnd(*dtable_buffer, 1), n = AxisFromEnd(*dtable_buffer, 0);
  JPRIM_REQUIRE(HaveSize(groups * count, ids_buffer) && HaveSize(groups * count * n, dy_buffer));
  const int32_t* ids = ids_buffer.typed_data();

  // A list for each row, of the places that looked it up.
  constexpr int64_t kEnd = -1;
  const std::shared_ptr<int64_t[]> lists(new (std::nothrow) int64_t[groups * (rows + count)]);
  if (!lists) return OutOfMemory();
  int64_t *first = lists.get(), *next = first + groups * rows;
  std::fill(first, next, kEnd);
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t i = (group + 1) * count - 1; i >= group * count; --i) {
      if (0 <= ids[i] && ids[i] < rows && ids[i] != padding) {
        next[i] = std::exchange(first[group * rows + ids[i]], i);
      }
    }
  }

  const int64_t cost = n * (1 + count / std::max<int64_t>(rows, 1));
  return WithElements(std::tie(dy_buffer, dtable_buffer), [&](auto* dy, auto* dtable) {
    return ParallelRows(pool, groups * rows, cost, [=, keep_alive = lists](int64_t row) {
      if (first[row] == kEnd) {
        std::fill_n(dtable + row * n, n, ElementOf<decltype(dtable)>{});
        return;
      }
      constexpr int64_t kBlock = 1024;
      for (int64_t column = 0; column < n; column += kBlock) {
        const int64_t width = std::min(kBlock, n - column);
        Vec sums[kBlock / kLanes];
        std::fill_n(sums, CeilDiv(width, kLanes), Vec{});
        for (int64_t i = first[row]; i != kEnd; i = next[i]) {
          const auto *term = dy + i * n + column, *ahead = dy + std::max(next[i], i) * n + column;
          ForEachVector(0, width, [&](auto at) JPRIM_BODY {
            at.Prefetch(ahead);
            sums[at.offset / kLanes] += at.Load(term);
          });
        }
        auto* total = dtable + row * n + column;
        ForEachVector(0, width,
                      [&](auto at) JPRIM_BODY { at.Store(total, sums[at.offset / kLanes]); });
      }
    });
  });
}

JPRIM_KERNEL(embedding, Embedding,
             WithPool().Arg<Ids>().Arg<Reals>().Attr<int32_t>("padding").Ret<Reals>());
JPRIM_KERNEL(embedding_grad, EmbeddingGrad,
             WithPool().Arg<Reals>().Arg<Ids>().Attr<int32_t>("padding").Ret<Reals>());

}  // namespace embedding
}  // namespace jprim
