nmgen_add_folder(formats nmgen_support ZLIB::ZLIB)
nmgen_vectorise(numbers/number_format.cpp weight/check.cpp weight/codes.cpp)

# The host includes the same codecs, layouts and arguments as the kernels.
target_include_directories(nmgen_formats PUBLIC ${PROJECT_SOURCE_DIR}/templates)
