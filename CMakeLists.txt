# Builds the library of dilconv.h alone, with neither torch nor Python. setup.py builds the package.
#
#   cmake -S . -B build/c && cmake --build build/c --parallel && cmake --install build/c
#
# Another project may add_subdirectory() this folder, and link dilconv::runtime.
cmake_minimum_required(VERSION 3.18)
project(dilconv LANGUAGES CXX)

include(GNUInstallDirs)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  csrc/core/*.cpp csrc/cpu/*.cpp csrc/engine/*.cpp csrc/library/*.cpp)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/csrc/library/exports.map)

add_library(dilconv_runtime SHARED ${sources})
add_library(dilconv::runtime ALIAS dilconv_runtime)
set_target_properties(dilconv_runtime PROPERTIES
  CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF
  EXPORT_NAME runtime LINK_DEPENDS ${exports} PUBLIC_HEADER dilconv/include/dilconv.h)
target_include_directories(dilconv_runtime PRIVATE csrc INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/dilconv/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# As in setup.py, and in every build type: the kernels are tuned at -O2. They test for NaN and order
# their sums, so they must not inherit the -ffast-math that audio projects often set.
target_compile_options(dilconv_runtime PRIVATE
  -O2 -fno-fast-math -ffp-contract=off -fno-semantic-interposition -Wno-psabi)
# Linked with -ffast-math, a library would set the floating-point mode as it is loaded.
target_link_options(dilconv_runtime PRIVATE -O2 -fno-fast-math -fno-unsafe-math-optimizations)
if(APPLE)
  target_link_options(dilconv_runtime PRIVATE LINKER:-exported_symbol,_dilconv_* LINKER:-dead_strip)
else()
  target_link_options(dilconv_runtime PRIVATE
    LINKER:--version-script=${exports} LINKER:--gc-sections LINKER:--no-undefined)
endif()
target_link_libraries(dilconv_runtime PRIVATE Threads::Threads)

install(TARGETS dilconv_runtime EXPORT dilconv)
install(EXPORT dilconv NAMESPACE dilconv:: FILE dilconv-config.cmake
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/dilconv)
