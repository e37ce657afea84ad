cmake_minimum_required(VERSION 3.18)
project(jprim LANGUAGES CXX)
include(CheckCXXSourceRuns)

set(JPRIM_ISAS all CACHE STRING "The instruction sets to build: all; widest, of those that this \
machine runs; suitable, which is that and the baseline; or a list of names")
option(JPRIM_INCREMENTAL "Compile each file on its own, so that an edit rebuilds only that" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE)

file(GLOB sources CONFIGURE_DEPENDS jprim/kernels/cpu/csrc/*.cc)

set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
# GCC would move a tile's loads so early that its sums no longer fit the registers.
set(neon_flags $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)

# The instruction sets of this architecture, from the narrowest up.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)")
  set(all neon)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)")
  set(all baseline avx2 avx512)
else()
  set(all baseline)
endif()

list(GET all 0 widest)
if(avx2 IN_LIST all AND NOT CMAKE_CROSSCOMPILING)
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx2\"); }" runs_avx2)
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx512vl\"); }" runs_avx512)
  foreach(isa avx2 avx512)
    if(runs_${isa})
      set(widest ${isa})
    endif()
  endforeach()
endif()

# The same sources make one plain shared library per instruction set. library.py picks one at run
# time, and library.cc says which of them the processor can run.
function(add_kernel_library isa)
  if(NOT isa IN_LIST all)
    message(FATAL_ERROR "JPRIM_ISAS holds ${isa}, but must hold all, widest, suitable or some of: ${all}")
  endif()
  add_library(jprim_${isa} SHARED ${sources})
  target_include_directories(jprim_${isa} SYSTEM PRIVATE "${jaxlib_dir}/include")
  target_compile_features(jprim_${isa} PRIVATE cxx_std_17)
  target_compile_options(jprim_${isa} PRIVATE
    -Wall -Wextra -fno-exceptions -fno-math-errno -ffp-contract=fast ${${isa}_flags})
  set_target_properties(jprim_${isa} PROPERTIES
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON PREFIX lib SUFFIX .so
    NO_SONAME ON)
  # XLA's header takes seconds to parse, so either way it is parsed once for many files.
  if(JPRIM_INCREMENTAL)
    target_precompile_headers(jprim_${isa} PRIVATE <xla/ffi/api/ffi.h>)
  else()
    set_target_properties(jprim_${isa} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
  endif()
  install(FILES $<TARGET_FILE:jprim_${isa}> DESTINATION jprim/kernels/cpu)
endfunction()

list(GET all 0 narrowest)
set(suitable ${widest} ${narrowest})
list(REMOVE_DUPLICATES suitable)
if(JPRIM_ISAS MATCHES "^(all|widest|suitable)$")
  set(chosen ${${JPRIM_ISAS}})
else()
  set(chosen ${JPRIM_ISAS})
endif()
foreach(isa IN LISTS chosen)
  add_kernel_library(${isa})
endforeach()

# It runs only if the install is copied to an older machine, and this halves its compile time.
if(JPRIM_ISAS STREQUAL "suitable" AND NOT widest STREQUAL narrowest)
  target_compile_options(jprim_${narrowest} PRIVATE -O1)
endif()
