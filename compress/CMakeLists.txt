nmgen_add_folder(compress nmgen_formats)
nmgen_vectorise(column_swaps.cpp pruning.cpp)
