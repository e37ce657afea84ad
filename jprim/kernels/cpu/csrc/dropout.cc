// Dropout, with the mask that jax.random.bernoulli draws from a partitionable threefry key.

#include "parallel.h"
#include "threefry.h"

namespace jprim {
namespace {

using Keys = ffi::Buffer<ffi::U32>;
using Numbers = ffi::Buffer<ffi::S32>;
using Mask = ffi::Buffer<ffi::U8>;
using MaskOut = ffi::ResultBuffer<ffi::U8>;

// x is [n], and the key is [2]; the rest are scalars. x is piece number `piece` of an array that
// is split across devices into pieces of n, and gets that piece of the mask.
ffi::Future Dropout(ffi::ThreadPool pool, Reals x_buffer, Keys key_buffer, Floats keep_buffer,
                    Floats factor_buffer, Numbers piece_buffer, int32_t uniform_bits,
                    RealsOut y_buffer, MaskOut mask_buffer) {
  const int64_t groups = OuterSize(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(groups * n, *y_buffer, *mask_buffer));
  JPRIM_REQUIRE(HaveSize(groups, keep_buffer, factor_buffer) && HaveSize(2 * groups, key_buffer));
  JPRIM_REQUIRE(HaveSize(groups, piece_buffer));
  JPRIM_REQUIRE(uniform_bits == 23 || uniform_bits == 24);
  const float* keeps = keep_buffer.typed_data();
  const float* factors = factor_buffer.typed_data();
  const uint32_t* keys = key_buffer.typed_data();
  const int32_t* pieces = piece_buffer.typed_data();
  uint8_t* masks = mask_buffer->typed_data();

  return WithElements(std::tie(x_buffer, y_buffer), [&](auto* xs, auto* ys) {
    return ParallelPieces(
        pool, groups, n, kDrawCost, [=](int64_t group, int64_t begin, int64_t end) {
          const float factor = factors[group];
          const auto* x = xs + group * n;
          auto* y = ys + group * n;
          uint8_t* mask = masks + group * n;
          const Bernoulli draws(keys + 2 * group, keeps[group], uniform_bits);
          draws.ForEach(pieces[group] * n, begin, end, [=](auto at, Ints kept) JPRIM_BODY {
            at.Store(y, (kept ? at.Load(x) : Vec{}) * factor);
            at.Store(mask, OnesWhere(kept));
          });
        });
  });
}

JPRIM_KERNEL(dropout, Dropout,
             WithPool()
                 .Arg<Reals>()
                 .Arg<Keys>()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Arg<Numbers>()
                 .Attr<int32_t>("uniform_bits")
                 .Ret<Reals>()
                 .Ret<Mask>());

}  // namespace
}  // namespace jprim
