nmgen_optimise_lightly()
nmgen_add_folder(cache nmgen_support SQLite::SQLite3 PkgConfig::xxhash)

set(embed_script ${PROJECT_SOURCE_DIR}/cmake/embed_shipped.cmake)
file(GLOB shipped CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/shipped/*.tsv)
add_custom_command(
  OUTPUT shipped_text.cpp
  COMMAND ${CMAKE_COMMAND} "-DFILES=${shipped}" -DOUTPUT=shipped_text.cpp -P ${embed_script}
  DEPENDS ${shipped} ${embed_script}
  COMMENT "Embedding the shipped results"
  VERBATIM)
target_sources(nmgen_cache PRIVATE shipped_text.cpp)
