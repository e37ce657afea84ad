// What every kernel's entry point needs: buffers, their shapes, errors and registration.
//
// Under vmap every buffer has the same extra leading axes. So a kernel finds its rows from the last
// axis, and takes a parameter with several rows to mean that many groups of consecutive rows.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "elements.h"

// XLA's templates only unpack a call's arguments, and would take a third of the compile time.
#if defined(__OPTIMIZE__) && !defined(__clang__)
#pragma GCC push_options
#pragma GCC optimize("O1")
#include "xla/ffi/api/ffi.h"
#pragma GCC pop_options
#else
#include "xla/ffi/api/ffi.h"
#endif

namespace jprim {

namespace ffi = xla::ffi;

using Floats = ffi::Buffer<ffi::F32>;
using FloatsOut = ffi::ResultBuffer<ffi::F32>;
// float32, bfloat16 or float16. `WithElements` reads them.
using Reals = ffi::AnyBuffer;
using RealsOut = ffi::Result<ffi::AnyBuffer>;

template <typename Buffer>
int64_t Size(const Buffer& buffer) {
  return buffer.element_count();
}

// The size of the axis that is `back` places before the last, or 1 if there is none.
template <typename Buffer>
int64_t AxisFromEnd(const Buffer& buffer, size_t back) {
  const auto dims = buffer.dimensions();
  return back < dims.size() ? dims[dims.size() - 1 - back] : 1;
}

// The product of all but the last `inner` axes.
template <typename Buffer>
int64_t OuterSize(const Buffer& buffer, size_t inner) {
  const auto dims = buffer.dimensions();
  int64_t size = 1;
  for (size_t axis = 0; axis + inner < dims.size(); ++axis) size *= dims[axis];
  return size;
}

template <typename... Buffers>
bool HaveSize(int64_t size, const Buffers&... buffers) {
  return ((Size(buffers) == size) && ...);
}

inline ffi::Future Failure(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(std::move(error));
  return future;
}

// Returns an error from the kernel, where going on would touch memory outside a buffer.
#define JPRIM_REQUIRE(condition) \
  if (!(condition))              \
  return Failure(ffi::Error::InvalidArgument("jprim: buffer shapes do not satisfy " #condition))

inline ffi::DataType TypeOf(const Reals& buffer) { return buffer.element_type(); }
inline ffi::DataType TypeOf(RealsOut buffer) { return buffer->element_type(); }

template <typename T>
const T* DataOf(const Reals& buffer) {
  return static_cast<const T*>(buffer.untyped_data());
}
template <typename T>
T* DataOf(RealsOut buffer) {
  return static_cast<T*>(buffer->untyped_data());
}

// Calls `body` with a pointer into each of the buffers, which must share one float type:
//
//   return WithElements(std::tie(x_buffer, y_buffer), [&](auto* x, auto* y) { ... });
template <typename... Buffers, typename Body>
ffi::Future WithElements(std::tuple<Buffers&...> buffers, Body body) {
  const auto dispatch = [&](auto&... each) -> ffi::Future {
    const auto all_are = [&](ffi::DataType type) { return ((TypeOf(each) == type) && ...); };
    if (all_are(ffi::F32)) return body(DataOf<float>(each)...);
    if (all_are(ffi::BF16)) return body(DataOf<BFloat16>(each)...);
    if (all_are(ffi::F16)) return body(DataOf<Float16>(each)...);
    return Failure(ffi::Error::InvalidArgument(
        "jprim: buffer types must all be float32, or all bfloat16, or all float16"));
  };
  return std::apply(dispatch, buffers);
}

void AdviseHugePages(const XLA_FFI_Rets& results);

// library.py reads this list.
struct Registration {
  Registration(const char* name, XLA_FFI_Handler* handler)
      : name(name), handler(handler), next(first) {
    first = this;
  }

  const char* name;
  XLA_FFI_Handler* handler;
  const Registration* next;
  static inline const Registration* first = nullptr;
};

// The start of every kernel's signature.
inline auto WithPool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

// Further operands, which a kernel does not read. They only say what it must run after.
using RunsAfter = ffi::RemainingArgs;

// Makes `function` the FFI target "jprim_<name>".
#define JPRIM_KERNEL(name, function, signature)                \
  XLA_FFI_Error* name##_handler(XLA_FFI_CallFrame* frame) {    \
    static auto* handler = signature.To(function).release();   \
    if (!frame->extension_start) AdviseHugePages(frame->rets); \
    return handler->Call(frame);                               \
  }                                                            \
  const Registration name##_registration("jprim_" #name, name##_handler)

}  // namespace jprim
