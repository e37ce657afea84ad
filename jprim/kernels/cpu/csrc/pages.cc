// XLA maps fresh memory for the temporaries of each run, and faulting that in 4 kB at a time can
// take as long as the run's arithmetic. So kernels ask for huge pages, as NumPy does for its
// arrays. It is only a hint, which Linux takes if its transparent huge pages are set to "madvise".

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

#include "handler.h"

namespace jprim {

#if defined(MADV_HUGEPAGE)
namespace {

constexpr uint64_t kHugePage = 2 << 20, kLargeResult = kHugePage / 4;

// `struct procmap_query`, which the headers of Linux before 6.11 lack.
struct MappingQuery {
  uint64_t size = sizeof(MappingQuery), flags = 0, address = 0, begin = 0, end = 0, rest[8] = {};
};

// Covers the whole mapping that holds the array, and so what XLA's own code writes too. An older
// Linux does not say where that ends, and gets the huge pages that the array touches.
void Advise(uint64_t address, uint64_t bytes) {
  MappingQuery mapping;
  mapping.address = address;
  mapping.begin = address / kHugePage * kHugePage;
  mapping.end = (address + bytes + kHugePage - 1) / kHugePage * kHugePage;
  if (const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC); maps >= 0) {
    ioctl(maps, _IOWR('f', 17, MappingQuery), &mapping);
    close(maps);
  }
  madvise(reinterpret_cast<void*>(mapping.begin), mapping.end - mapping.begin, MADV_HUGEPAGE);
}

}  // namespace

void AdviseHugePages(const XLA_FFI_Rets& results) {
  static const char* const setting = std::getenv("JPRIM_HUGE_PAGES");
  if (setting && std::string_view(setting) == "0") return;
  for (int64_t i = 0; i < results.size; ++i) {
    const ffi::AnyBuffer result(static_cast<XLA_FFI_Buffer*>(results.rets[i]));
    if (result.size_bytes() < kLargeResult) continue;
    Advise(reinterpret_cast<uintptr_t>(result.untyped_data()), result.size_bytes());
  }
}
#else
void AdviseHugePages(const XLA_FFI_Rets&) {}
#endif

}  // namespace jprim
