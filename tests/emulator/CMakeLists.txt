# Linked statically, so that a test program runs on a machine without Boost.
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost CONFIG REQUIRED COMPONENTS context)

file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.cuh)
set(embed_script ${PROJECT_SOURCE_DIR}/cmake/embed_templates.cmake)
add_custom_command(
  OUTPUT host_headers.cpp
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR} -DOUTPUT=host_headers.cpp
          -DHEADER=tests/emulator/host_compiler.hpp -DFUNCTION=nmgen::emulator::host_headers -P ${embed_script}
  DEPENDS ${headers} ${embed_script}
  COMMENT "Embedding the emulator's headers")

file(GLOB sources CONFIGURE_DEPENDS *.cpp instructions/*.cpp)
list(FILTER sources EXCLUDE REGEX "_test\\.cpp$")
add_library(nmgen_emulator STATIC ${sources} host_headers.cpp)
target_include_directories(nmgen_emulator PRIVATE ${PROJECT_SOURCE_DIR}/templates)
target_link_libraries(nmgen_emulator PUBLIC nmgen_generator PRIVATE Boost::context Threads::Threads)
target_precompile_headers(nmgen_emulator REUSE_FROM nmgen_headers)
nmgen_compile_by_folder(nmgen_emulator)

# Only kernels call the instructions, so the linker would neither keep nor export them.
target_link_options(nmgen_emulator INTERFACE
  "LINKER:--whole-archive,$<TARGET_FILE:nmgen_emulator>,--no-whole-archive" "LINKER:--export-dynamic")

# To find uses after return, AddressSanitizer would give each fiber a fake stack, which an abandoned one never frees.
target_compile_options(nmgen_emulator PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=asan-use-after-return=0>)

# Most of a test's time is spent here, on arrays of fixed size, in loops that sanitizers would keep from vectorising.
set_source_files_properties(tensor_core.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all" SKIP_PRECOMPILE_HEADERS ON)
