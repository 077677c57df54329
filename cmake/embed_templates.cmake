# Writes OUTPUT, a source file that defines FUNCTION, which HEADER declares, to return every .cuh file below FOLDER.
if(NOT DEFINED FUNCTION)
  set(FUNCTION nmgen::template_files)
  set(HEADER generator/source.hpp)
endif()

file(GLOB_RECURSE names RELATIVE ${FOLDER} ${FOLDER}/*.cuh)
set(entries "")
foreach(name IN LISTS names)
  file(READ ${FOLDER}/${name} text)
  string(APPEND entries "      {\"${name}\", R\"template(${text})template\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"${HEADER}\"

std::span<const nmgen::TemplateFile> ${FUNCTION}() {
  static constexpr TemplateFile files[] = {
${entries}  };
  return files;
}
")
