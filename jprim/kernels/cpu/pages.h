// XLA maps fresh memory for the temporaries of each run, and faulting that in 4 kB at a time can
// take as long as the run's arithmetic. So kernels ask for huge pages, as NumPy does for its
// arrays.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace jprim {

// Only a hint, which Linux takes if its transparent huge pages are set to "madvise". It is rounded
// outward to whole huge pages, and so also covers the neighbours that XLA's own code writes.
inline void AdviseHugePages([[maybe_unused]] const XLA_FFI_Rets& results) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20, kLargeResult = kHugePage / 4;
  static const char* const setting = std::getenv("JPRIM_HUGE_PAGES");
  if (setting && std::string_view(setting) == "0") return;
  for (int64_t i = 0; i < results.size; ++i) {
    const xla::ffi::AnyBuffer result(static_cast<XLA_FFI_Buffer*>(results.rets[i]));
    if (result.size_bytes() < kLargeResult) continue;
    const auto begin = reinterpret_cast<uintptr_t>(result.untyped_data());
    const uintptr_t first = begin / kHugePage, last = (begin + result.size_bytes() - 1) / kHugePage;
    madvise(reinterpret_cast<void*>(first * kHugePage), (last + 1 - first) * kHugePage,
            MADV_HUGEPAGE);
  }
#endif
}

}  // namespace jprim
