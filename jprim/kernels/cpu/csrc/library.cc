// The functions that library.py calls.

#include <string_view>

#include "product.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#if defined(_WIN32)
#define JPRIM_EXPORT extern "C" __declspec(dllexport)
#else
#define JPRIM_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace jprim {
namespace library {

#if defined(__x86_64__)
// __builtin_cpu_supports needs a runtime that not every toolchain has.
struct Features {
  Features(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;
};

bool HasAll(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Whether the operating system saves these groups of registers.
bool AreSaved(unsigned registers) {
  if (!HasAll(Features(1, 0).c, bit_OSXSAVE)) return false;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return HasAll(low, registers);
}
#endif

ffi::Error CountThreads(ffi::ThreadPool pool, ffi::ResultBufferR0<ffi::S32> count) {
  *count->typed_data() = Threads(pool);
  return ffi::Error::Success();
}

JPRIM_KERNEL(threads, CountThreads, WithPool().Ret<ffi::BufferR0<ffi::S32>>());

JPRIM_EXPORT const Registration* jprim_first_kernel() { return Registration::first; }

JPRIM_EXPORT int jprim_panel() { return kPanel; }

JPRIM_EXPORT void jprim_set_usable_cores(int cores) { usable_cores = cores; }

// The `Extension`s that the processor has for this library's instruction set.
JPRIM_EXPORT int32_t jprim_extensions() {
  bool has_dots = false, has_bfloat16 = false;
#if defined(__x86_64__)
  // Every processor with AMX has AVX512-BF16 too.
  has_bfloat16 = AreSaved(0xe6) && HasAll(Features(7, 1).a, 1 << 5);
  if (kLanes == 16) has_dots = HasAll(Features(7, 0).c, 1 << 11);
  if (kLanes == 8) has_dots = HasAll(Features(7, 1).a, 1 << 4);
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
  };
  has_dots = has("hw.optional.arm.FEAT_DotProd"), has_bfloat16 = has("hw.optional.arm.FEAT_BF16");
#elif defined(__aarch64__) && defined(__linux__)
  // HWCAP_ASIMDDP and HWCAP2_BF16, which older headers lack.
  has_dots = getauxval(AT_HWCAP) & 1 << 20, has_bfloat16 = getauxval(AT_HWCAP2) & 1 << 14;
#endif
#if !defined(JPRIM_HAS_DOT_PRODUCTS)
  has_dots = false;
#endif
  return has_dots * kDotProducts | has_bfloat16 * kBFloat16Products;
}

JPRIM_EXPORT void jprim_use_extensions(int32_t extensions) { usable_extensions = extensions; }

// Whether the processor has all that CMakeLists.txt turns on for this instruction set.
JPRIM_EXPORT bool jprim_can_run(const char* name) {
  const std::string_view isa = name;
#if defined(__x86_64__)
  const unsigned extended = Features(7, 0).b;
  if (isa == "avx2") {
    return AreSaved(0x6) && HasAll(Features(1, 0).c, bit_FMA | bit_F16C) &&
           HasAll(extended, bit_AVX2);
  }
  if (isa == "avx512") {
    return AreSaved(0xe6) &&
           HasAll(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  }
#endif
  return isa == "baseline" || isa == "neon";
}

}  // namespace library
}  // namespace jprim
