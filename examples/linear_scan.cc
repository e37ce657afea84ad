// The CPU kernel of docs/kernel-guide.md: h[t] = decay[t] * h[t - 1] + x[t].

#include <algorithm>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Matrix = ffi::BufferR2<ffi::F32>;

static ffi::Error Scan(Matrix decay, Matrix x, ffi::Result<Matrix> out) {
  const size_t size = x.element_count(), channels = x.dimensions()[1];
  if (decay.element_count() != size || out->element_count() != size) {
    return ffi::Error::InvalidArgument("decay, x and the result differ in size");
  }
  const float *a = decay.typed_data(), *b = x.typed_data();
  float* h = out->typed_data();
  std::copy_n(b, std::min(channels, size), h);
  for (size_t i = channels; i < size; ++i) h[i] = a[i] * h[i - channels] + b[i];
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(LinearScan, Scan,
                              ffi::Ffi::Bind().Arg<Matrix>().Arg<Matrix>().Ret<Matrix>());
