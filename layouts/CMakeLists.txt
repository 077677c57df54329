nmgen_add_folder(layouts nmgen_formats)

# The host includes the same layouts and arguments as the kernels.
target_include_directories(nmgen_layouts PUBLIC ${PROJECT_SOURCE_DIR}/templates)
