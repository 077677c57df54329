nmgen_add_folder(models nmgen_compress PkgConfig::xxhash)
nmgen_vectorise(import/coded_matrix.cpp import/gptq_awq.cpp import/marlin_24.cpp import/scaled_codes.cpp)
