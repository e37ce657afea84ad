# The toolchain for a target such as aarch64-linux-gnu.2.27. Zig links its own C++ library in.
string(REGEX MATCH "^([^-]+)-([a-z]+)" parts "$ENV{JPRIM_TARGET}")
set(CMAKE_SYSTEM_PROCESSOR "${CMAKE_MATCH_1}")
set(system_linux Linux)
set(system_macos Darwin)
set(system_windows Windows)
set(CMAKE_SYSTEM_NAME "${system_${CMAKE_MATCH_2}}")

set(CMAKE_CXX_COMPILER "$ENV{JPRIM_ZIG}" c++ -target "$ENV{JPRIM_TARGET}")
# Without -O3, CMake's trials would have Zig build a second C++ library, for debugging.
set(CMAKE_CXX_FLAGS_INIT "-O3 -g0 -Wno-nullability-completeness")
set(CMAKE_SHARED_LINKER_FLAGS_INIT -s)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# Neither is run, but CMake looks for them.
set(CMAKE_INSTALL_NAME_TOOL "$ENV{JPRIM_ZIG}")
set(CMAKE_RC_COMPILER "$ENV{JPRIM_ZIG}")
