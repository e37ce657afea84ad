// XLA maps fresh memory for the temporaries of each run, and faulting that in 4 kB at a time can
// take as long as the run's arithmetic. So kernels ask for huge pages, as NumPy does for its
// arrays. It is only a hint, which Linux takes if its transparent huge pages are set to "madvise".
//
// Only a result is known to be XLA's. What lies beside it may be the user's, since Linux merges
// neighbouring mappings, and so may an operand, which JAX can take from NumPy without a copy.

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include <cstdlib>
#include <string_view>

#include "handler.h"

namespace jprim {

#if defined(MADV_HUGEPAGE)
void AdviseHugePages(const XLA_FFI_Rets& results) {
  constexpr uintptr_t kHugePage = 2 << 20;
  static const char* const setting = std::getenv("JPRIM_HUGE_PAGES");
  if (setting && std::string_view(setting) == "0") return;
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges;
  for (int64_t i = 0; i < results.size; ++i) {
    const ffi::AnyBuffer result(static_cast<XLA_FFI_Buffer*>(results.rets[i]));
    const auto address = reinterpret_cast<uintptr_t>(result.untyped_data());
    if (result.size_bytes() >= kHugePage / 8)
      ranges.emplace_back(address, address + result.size_bytes());
  }
  std::sort(ranges.begin(), ranges.end());
  for (size_t i = 0; i < ranges.size(); ++i) {
    const uintptr_t begin = (ranges[i].first + kHugePage - 1) / kHugePage * kHugePage;
    // Results that touch share the pages at their ends.
    while (i + 1 < ranges.size() && ranges[i + 1].first == ranges[i].second) ++i;
    const uintptr_t end = ranges[i].second / kHugePage * kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
}
#else
void AdviseHugePages(const XLA_FFI_Rets&) {}
#endif

// Leaves its results as they are, so that no page is touched before it is needed.
ffi::Error Empty(RunsAfter, ffi::RemainingRets) { return ffi::Error::Success(); }

JPRIM_KERNEL(empty, Empty, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace jprim
