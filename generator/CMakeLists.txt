nmgen_optimise_lightly()
nmgen_add_folder(generator nmgen_compress nmgen_layouts PkgConfig::xxhash ${CMAKE_DL_LIBS})

set(templates_folder ${PROJECT_SOURCE_DIR}/templates)
set(embed_script ${PROJECT_SOURCE_DIR}/cmake/embed_templates.cmake)
file(GLOB_RECURSE templates CONFIGURE_DEPENDS ${templates_folder}/*.cuh)
add_custom_command(
  OUTPUT template_files.cpp
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${templates_folder} -DOUTPUT=template_files.cpp -P ${embed_script}
  DEPENDS ${templates} ${embed_script}
  COMMENT "Embedding the templates")
target_sources(nmgen_generator PRIVATE template_files.cpp)
