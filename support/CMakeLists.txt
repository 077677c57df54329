nmgen_add_folder(support Threads::Threads nlohmann_json::nlohmann_json)
