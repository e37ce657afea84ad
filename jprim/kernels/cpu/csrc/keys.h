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
JPRIM_INLINE KeyVector<K> LoadKeys(const K* first) {
  KeyVector<K> keys;
  std::memcpy(&keys, first, sizeof keys);
  return keys;
}

// Its functions take the bits of one element, or a vector of them.
template <typename K>
struct Ordering {
  // All zeros are equal, and so are all NaNs, which come last. XLA takes a subnormal number for 0.
  template <typename V>
  JPRIM_INLINE V Key(V bits) const {
    return IsNan(bits)                            ? V(V{} + kLargest<K>)
           : V(bits & kLargest<K>) < least_normal ? V{}
                                                  : Total(bits);
  }
  // -0 is below 0, and a NaN goes by its sign. This is its own inverse.
  template <typename V>
  JPRIM_INLINE V Total(V bits) const {
    return bits ^ (bits >> (8 * sizeof(K) - 1) & if_negative) ^ always;
  }
  template <typename V>
  JPRIM_INLINE auto IsNan(V bits) const {
    return V(bits & kLargest<K>) > infinity;
  }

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
