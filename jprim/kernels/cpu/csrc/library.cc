// The functions that library.py calls.

#include <string_view>

#include "tiles.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define JPRIM_EXPORT extern "C" __attribute__((visibility("default")))

JPRIM_EXPORT const jprim::Registration* jprim_first_kernel() { return jprim::Registration::first; }

JPRIM_EXPORT int jprim_panel() { return jprim::kPanel; }

// AVX512-BF16, which every processor with AMX has too.
JPRIM_EXPORT int jprim_multiplies_bfloat16() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 5);
#else
  return false;
#endif
}

// Whether the processor has all that CMakeLists.txt turns on for this instruction set.
JPRIM_EXPORT bool jprim_can_run(const char* name) {
  const std::string_view isa = name;
#if defined(__x86_64__)
  if (isa == "avx2") {
    // Older compilers have no name for F16C in __builtin_cpu_supports.
    unsigned eax, ebx, ecx, edx;
    const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
  }
  if (isa == "avx512") {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return isa == "baseline" || isa == "neon";
}
