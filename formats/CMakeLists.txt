nmgen_add_folder(formats Threads::Threads nlohmann_json::nlohmann_json ZLIB::ZLIB)
