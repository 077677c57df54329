nmgen_add_folder(formats Threads::Threads nlohmann_json::nlohmann_json ZLIB::ZLIB PkgConfig::xxhash)
# At -O2, GCC vectorises no loop of unknown length. The search for a permutation is made of them, and so are the work on
# quantised checkpoints and the measure of what pruning removed.
set_source_files_properties(column_swaps.cpp coded_matrix.cpp codes.cpp encoded/gptq_awq.cpp encoded/marlin_24.cpp
  encoded/scaled_codes.cpp prune_loss.cpp PROPERTIES COMPILE_OPTIONS -O3)
