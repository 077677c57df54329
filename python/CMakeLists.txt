find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(nmgen_python NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_compile_options(nanobind-static PRIVATE -Wno-shadow)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
nmgen_compile_by_folder(nmgen_python)
set_target_properties(nmgen_python PROPERTIES OUTPUT_NAME _core)
target_compile_definitions(nmgen_python PRIVATE NMGEN_VERSION="${PROJECT_VERSION}")
target_link_libraries(nmgen_python PRIVATE nmgen_runtime)
# The library's symbols must not meet those of another copy of it, or of PyTorch's fmt.
target_link_options(nmgen_python PRIVATE LINKER:--exclude-libs,ALL)

# These make the wheel, and also the folder that the tests import. A plain install leaves them out.
set(in_package COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY nmgen _nmgen_command _nmgen_vllm DESTINATION . ${in_package} PATTERN __pycache__ EXCLUDE)
install(TARGETS nmgen_python LIBRARY DESTINATION nmgen ${in_package})
install(TARGETS nmgen RUNTIME DESTINATION _nmgen_command/bin ${in_package})
