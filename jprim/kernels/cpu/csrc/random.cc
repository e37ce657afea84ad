// The bits that jax.random draws from a partitionable threefry key.

#include "parallel.h"
#include "threefry.h"

namespace jprim {
namespace {

using Words = ffi::Buffer<ffi::U32>;

// The key is [..., 2], and y is [..., n], of unsigned integers.
ffi::Future RandomBits(ffi::ThreadPool pool, Words key_buffer, RealsOut y_buffer) {
  const int64_t groups = OuterSize(*y_buffer, 1), n = AxisFromEnd(*y_buffer, 0);
  JPRIM_REQUIRE(HaveSize(2 * groups, key_buffer));
  const uint32_t* keys = key_buffer.typed_data();
  const auto run = [&](auto* y) {
    using T = ElementOf<decltype(y)>;
    return ParallelPieces(pool, groups, n, kDrawCost,
                          [=](int64_t group, int64_t begin, int64_t end) {
                            constexpr int64_t kAtOnce = kVectorsPerDraw * kLanes;
                            const uint32_t key[2] = {keys[2 * group], keys[2 * group + 1]};
                            for (int64_t first = begin; first < end; first += kAtOnce) {
                              const Threefry draws(key, first);
                              Packed<T> bits[kVectorsPerDraw];
                              for (int v = 0; v < kVectorsPerDraw; ++v) draws.Write(v, bits[v]);
                              T* out = y + group * n + first;
                              if (first + kAtOnce <= end)
                                std::memcpy(out, bits, sizeof bits);
                              else
                                std::memcpy(out, bits, (end - first) * sizeof(T));
                            }
                          });
  };
  const ffi::DataType type = TypeOf(y_buffer);
  if (type == ffi::U8) return run(DataOf<uint8_t>(y_buffer));
  if (type == ffi::U16) return run(DataOf<uint16_t>(y_buffer));
  if (type == ffi::U32) return run(DataOf<uint32_t>(y_buffer));
  JPRIM_REQUIRE(type == ffi::U64);
  return run(DataOf<uint64_t>(y_buffer));
}

JPRIM_KERNEL(random_bits, RandomBits, WithPool().Arg<Words>().Ret<Reals>());

}  // namespace
}  // namespace jprim
