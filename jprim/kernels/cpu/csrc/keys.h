// Any real element as a signed integer of its own width, which compares as JAX has it.
#pragma once

#include "loops.h"
#include "parallel.h"

namespace jprim {

template <typename K>
constexpr K kLargest = std::numeric_limits<K>::max();
template <typename K>
constexpr K kSmallest = std::numeric_limits<K>::min();

template <typename K>
constexpr int kKeyLanes = sizeof(Vec) / sizeof(K);
template <typename K>
using KeyVector = typename VectorOf<K, kKeyLanes<K>>::type;

template <typename K>
struct Ordering {
  // All zeros are equal, and so are all NaNs, which come last. XLA takes a subnormal number for 0.
  JPRIM_INLINE K Key(K bits) const {
    const K magnitude = bits & kLargest<K>;
    return magnitude > infinity ? kLargest<K> : magnitude < least_normal ? K(0) : Total(bits);
  }
  // -0 is below 0, and a NaN goes by its sign. This is its own inverse.
  JPRIM_INLINE K Total(K bits) const { return bits ^ (bits < 0 ? if_negative : K(0)) ^ always; }

  bool IsFloat() const { return if_negative != 0; }

  // The bits to flip, and two magnitudes.
  K if_negative = 0, always = 0, infinity = kLargest<K>, least_normal = 0;
};

template <typename K>
constexpr Ordering<K> OfFloats(int mantissa_bits, bool flushes = true) {
  const K unit = K(1) << mantissa_bits;
  return {kLargest<K>, 0, K(kLargest<K> - unit + 1), flushes ? unit : K(1)};
}

// Calls `body` with the ordering of a type, or else `otherwise`.
template <typename Body, typename Otherwise>
auto WithOrdering(ffi::DataType type, Body body, Otherwise otherwise) {
  Ordering<int16_t> narrow;
  Ordering<int32_t> usual;
  Ordering<int64_t> wide;
  // float16 is compared as float32, in which none of its numbers is subnormal.
  if (type == ffi::F16) narrow = OfFloats<int16_t>(10, /*flushes=*/false);
  if (type == ffi::BF16) narrow = OfFloats<int16_t>(7);
  if (type == ffi::F32) usual = OfFloats<int32_t>(23);
  if (type == ffi::F64) wide = OfFloats<int64_t>(52);
  if (type == ffi::U16) narrow.always = kSmallest<int16_t>;
  if (type == ffi::U32) usual.always = kSmallest<int32_t>;
  if (type == ffi::U64) wide.always = kSmallest<int64_t>;
  const auto is = [=](auto... types) { return ((type == types) || ...); };
  if (is(ffi::F16, ffi::BF16, ffi::S16, ffi::U16)) return body(narrow);
  if (is(ffi::F32, ffi::S32, ffi::U32)) return body(usual);
  if (is(ffi::F64, ffi::S64, ffi::U64)) return body(wide);
  return otherwise();
}

template <typename Body>
ffi::Future WithOrdering(ffi::DataType type, Body body) {
  return WithOrdering(type, body, [] {
    return Failure(ffi::Error::InvalidArgument("jprim: keys must be real, of 16, 32 or 64 bits"));
  });
}

template <typename O>
using KeyOf = decltype(O::always);

}  // namespace jprim
