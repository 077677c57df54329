# libnmgen, which is what other C++ projects link, and its installation together with the command.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# It is shared, so that a user's build needs none of the libraries that are used inside it.
add_library(nmgen_library SHARED)
add_library(nmgen::nmgen ALIAS nmgen_library)
foreach(folder support cache formats compress layouts models generator runtime)
  target_sources(nmgen_library PRIVATE $<TARGET_OBJECTS:nmgen_${folder}>)
endforeach()
target_link_libraries(nmgen_library PRIVATE nmgen_runtime)
target_include_directories(nmgen_library INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(nmgen_library INTERFACE cxx_std_20)
# Later releases keep the source interface, but its structs may grow, so each minor version has its own soname.
set_target_properties(nmgen_library PROPERTIES OUTPUT_NAME nmgen EXPORT_NAME nmgen
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/nmgen)
write_basic_package_version_file(nmgen-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS nmgen)
install(TARGETS nmgen_library EXPORT nmgen INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/nmgen TYPE INCLUDE)
install(EXPORT nmgen FILE nmgen-config.cmake NAMESPACE nmgen:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/nmgen-config-version.cmake DESTINATION ${package_folder})
