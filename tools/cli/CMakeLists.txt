nmgen_optimise_lightly()
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(nmgen ${sources})
target_link_libraries(nmgen PRIVATE nmgen_tuner CLI11::CLI11)
target_precompile_headers(nmgen REUSE_FROM nmgen_headers)
nmgen_compile_by_folder(nmgen)
# Arguments are parsed once, and CLI11 is slow to optimise.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS NMGEN_VERSION="${PROJECT_VERSION}")
