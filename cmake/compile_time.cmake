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

nmgen_add_headers(nmgen_headers)
