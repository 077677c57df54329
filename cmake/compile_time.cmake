# What keeps the build quick.

# Parsing these is half the work of compiling a typical file. None of ours is among them, so they are compiled once.
# Every file pays for the templates that they instantiate, which rules out <nlohmann/json.hpp>.
set(common_headers <algorithm> <array> <bit> <cmath> <cstring> <filesystem> <functional> <map> <memory> <mutex>
  <numeric> <optional> <set> <span> <string> <vector> <fmt/ranges.h>)

# Makes a target that is only its precompiled headers, for REUSE_FROM. A file with other -O flags must skip them.
function(nmgen_add_headers target)
  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  add_library(${target} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  target_link_libraries(${target} PRIVATE fmt::fmt)
  target_precompile_headers(${target} PRIVATE ${common_headers} ${ARGN})
endfunction()

option(NMGEN_UNITY "Compile the files of each folder as one" ON)

# The files of a folder instantiate and optimise much the same templates, so they are compiled as one. Names that are
# private to a file must then differ within its folder. Families are left out: each has its own `axes` and `design`.
function(nmgen_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${NMGEN_UNITY} UNITY_BUILD_MODE GROUP)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>) # It is meant for headers.
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "/families/[^/]*$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP "${group}_folder")
  endforeach()
endfunction()

# For a folder where little time is spent at run time, which then compiles in two thirds of the time.
function(nmgen_optimise_lightly)
  add_compile_options($<$<CONFIG:Release>:-O1>)
endfunction()
