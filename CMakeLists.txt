cmake_minimum_required(VERSION 3.22)
project(nmgen VERSION 0.1.0 LANGUAGES CXX)

option(NMGEN_TESTS "Build the tests" OFF)
option(NMGEN_PYTHON "Build the Python package" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
# Programs too, where CMake would choose -fPIE, so that they can share the libraries' precompiled header.
add_compile_options(-fPIC -fno-semantic-interposition)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(SQLite3 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

include(cmake/precompiled_headers.cmake)

# Makes the library nmgen_<folder> of every source file below the calling folder.
function(nmgen_add_folder folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(nmgen_${folder} STATIC ${sources})
  target_include_directories(nmgen_${folder} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_compile_features(nmgen_${folder} PUBLIC cxx_std_20)
  target_link_libraries(nmgen_${folder} PUBLIC fmt::fmt ${ARGN})
  target_precompile_headers(nmgen_${folder} REUSE_FROM nmgen_headers)
endfunction()

# At -O2, GCC vectorises no loop of unknown length. These files are made of loops over every weight.
function(nmgen_vectorise)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
endfunction()

add_subdirectory(support)
add_subdirectory(cache)
add_subdirectory(formats)
add_subdirectory(compress)
add_subdirectory(reference)
add_subdirectory(layouts)
add_subdirectory(models)
add_subdirectory(generator)
add_subdirectory(runtime)
add_subdirectory(tuner)
add_subdirectory(tools/cli)
include(cmake/library.cmake)
add_subdirectory(examples)
add_subdirectory(benchmarks)

if(NMGEN_PYTHON)
  add_subdirectory(python)
endif()

if(NMGEN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
