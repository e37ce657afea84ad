cmake_minimum_required(VERSION 3.18)
project(jprim LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE)

file(GLOB sources CONFIGURE_DEPENDS jprim/kernels/cpu/csrc/*.cc)

# The same sources make one plain shared library per instruction set. library.py picks one at run
# time, and library.cc says which of them the processor can run.
function(add_kernel_library isa)
  add_library(jprim_${isa} MODULE ${sources})
  target_include_directories(jprim_${isa} SYSTEM PRIVATE "${jaxlib_dir}/include")
  target_compile_features(jprim_${isa} PRIVATE cxx_std_17)
  target_compile_options(jprim_${isa} PRIVATE -Wall -Wextra -fno-math-errno -ffp-contract=fast ${ARGN})
  # One translation unit, because XLA's header takes seconds to parse.
  set_target_properties(jprim_${isa} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    PREFIX lib SUFFIX .so)
  install(TARGETS jprim_${isa} DESTINATION jprim/kernels/cpu)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)")
  add_kernel_library(neon)
else()
  add_kernel_library(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)")
  add_kernel_library(avx2 -mavx2 -mfma -mf16c)
  add_kernel_library(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
