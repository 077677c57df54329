nmgen_add_folder(formats nmgen_support ZLIB::ZLIB)
nmgen_vectorise(numbers/number_format.cpp weight/check.cpp weight/codes.cpp)
