# Builds the kernels for pip. If that fails, the package gets the log in their place, since pip
# shows nothing of an install that succeeds. These variables of the environment change that:
#
#   JPRIM_REQUIRE_KERNELS=1   a failure fails the install
#   JPRIM_ISAS                the instruction sets, as in ../CMakeLists.txt
#   JPRIM_TARGET              a target of Zig's, for a wheel with every instruction set
cmake_minimum_required(VERSION 3.21)
project(jprim_package LANGUAGES NONE)
find_package(Python REQUIRED COMPONENTS Interpreter)

set(options -G "${CMAKE_GENERATOR}" "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
  "-DPython_EXECUTABLE=${Python_EXECUTABLE}" -DCMAKE_BUILD_TYPE=Release)
set(isas suitable)
set(is_required "$ENV{JPRIM_REQUIRE_KERNELS}")
if(DEFINED ENV{JPRIM_TARGET})
  set(is_required ON)
elseif(DEFINED JPRIM_TARGET)
  # pyproject.toml defines this on Windows.
  set(ENV{JPRIM_TARGET} "${JPRIM_TARGET}")
endif()
if(DEFINED ENV{JPRIM_TARGET})
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ziglang; print(ziglang.__path__[0])"
    OUTPUT_VARIABLE zig_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_program(zig zig PATHS "${zig_folder}" NO_DEFAULT_PATH REQUIRED)
  set(ENV{JPRIM_ZIG} "${zig}")
  list(APPEND options "-DCMAKE_TOOLCHAIN_FILE=${CMAKE_CURRENT_SOURCE_DIR}/zig.cmake")
  set(isas all)
endif()
if(DEFINED ENV{JPRIM_ISAS})
  set(isas "$ENV{JPRIM_ISAS}")
endif()

set(folder "${CMAKE_CURRENT_BINARY_DIR}/kernels")
set(log "${CMAKE_CURRENT_BINARY_DIR}/build.log")
macro(run_cmake)
  if(NOT failed)
    execute_process(COMMAND "${CMAKE_COMMAND}" ${ARGV} RESULT_VARIABLE failed
      OUTPUT_VARIABLE output ERROR_VARIABLE output ECHO_OUTPUT_VARIABLE ECHO_ERROR_VARIABLE)
    file(WRITE "${log}" "${output}")
  endif()
endmacro()

run_cmake(-S "${CMAKE_CURRENT_SOURCE_DIR}/.." -B "${folder}" ${options} "-DJPRIM_ISAS=${isas}")
run_cmake(--build "${folder}" --config Release)
run_cmake(--install "${folder}" --prefix "${folder}/installed")
if(NOT failed)
  install(DIRECTORY "${folder}/installed/" DESTINATION .)
elseif(is_required)
  message(FATAL_ERROR "The CPU kernels could not be built. The cause is above.")
else()
  install(FILES "${log}" DESTINATION jprim/kernels/cpu)
endif()
