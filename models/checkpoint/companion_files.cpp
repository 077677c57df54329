#include "models/checkpoint/companion_files.hpp"

#include <algorithm>
#include <cctype>
#include <set>

#include <fnmatch.h>

#include "models/checkpoint/config.hpp"
#include "support/errors.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

namespace fs = std::filesystem;

bool matches(const fs::path& name, std::initializer_list<const char*> globs) {
  return std::ranges::any_of(globs, [&](const char* glob) { return fnmatch(glob, name.c_str(), FNM_CASEFOLD) == 0; });
}

/// Those of transformers, sentence-transformers and PEFT.
bool is_config_file(const fs::path& name) {
  return matches(name, {"config.json", "generation_config.json", "*tokenizer_config.json", "*processor_config.json",
                        "adapter_config.json", "modules.json", "router_config.json", "speaker_embeddings_path.json",
                        "sentence_*_config.json", "config_sentence_transformers.json"});
}

bool is_tokenizer_file(const fs::path& name) {
  return matches(name, {"tokenizer*.json", "tokenizer.model*", "*.tokenizer", "*.model", "*.spm", "*.tiktoken",
                        "*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "dict.txt", "*.jinja"}) ||
         matches(name,
                 {"added_tokens.json", "special_tokens_map.json", "normalizer.json", "byte_maps.json", "emoji.json",
                  "word_shape.json", "word_pronunciation.json", "tekken.json", "chat_template.json", "alphabet.json"});
}

bool is_code_file(const fs::path& name) {
  return matches(name,
                 {"modeling_*.py", "configuration_*.py", "tokenization_*.py", "processing_*.py", "*_processing_*.py",
                  "generation_*.py", "feature_extraction_*.py", "handler.py", "requirements.txt"});
}

bool is_card_or_licence(const fs::path& name) {
  const bool is_text = matches(name, {"*.md", "*.txt", "*.rst", "*.pdf", "*.html", "*.cff", "*-[0-9].[0-9]"});
  return name == "modelcard.json" ||
         ((is_text || !name.has_extension()) && matches(name, {"readme*", "model*card*", "*licen[cs]e*", "copying*",
                                                               "notice*", "*use*policy*", "citation*"}));
}

bool holds_weights(const fs::path& name) {
  return is_pickle_name(name) || matches(name, {"*.safetensors", "*.index.json", "*.h5", "*.msgpack", "*.onnx",
                                                "*.onnx_data", "*.ot", "*.gguf", "*.tflite"});
}

bool is_adapter_file(const fs::path& name) { return name == "adapter_config.json" || name.stem() == adapter_file_stem; }

bool is_hidden(const fs::path& name) { return name.native().starts_with('.'); }

/// A snapshot of the Hub's cache links to its repository's `blobs`, which may link on to the cache's shared ones.
bool is_hub_blob(const fs::path& target, const fs::path& root) {
  const fs::path folder = target.parent_path();
  if (folder.parent_path().filename() == "blobs") return target.filename().native().size() == 64;
  if (folder.filename() != "blobs" || !matches(folder.parent_path().filename(), {"models--*"})) return false;
  const bool is_snapshot = root.parent_path().filename() == "snapshots";
  return !is_snapshot || root.parent_path().parent_path() == folder.parent_path();
}

/// Runs of the characters that names are made of, so a path gives each of its parts.
std::vector<std::string_view> words_of(std::string_view text) {
  const auto is_letter = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.' || letter > 127;
  };
  std::vector<std::string_view> words;
  for (const char* end = text.begin(); end != text.end();) {
    const char* start = std::find_if(end, text.end(), is_letter);
    end = std::find_if_not(start, text.end(), is_letter);
    if (start != end) words.emplace_back(start, end);
  }
  return words;
}

/// The names of files and folders that the model's own files mention.
class Mentions {
 public:
  void read(const fs::path& file) {
    const fs::path name = file.filename();
    const bool is_code = name.extension() == ".py";
    const bool is_card = name.extension() == ".md";
    if ((!is_code && !is_card && !is_config_file(name)) || fs::file_size(file) > max_json_bytes) return;
    const MappedFile text(file);
    const bool is_settings = matches(name, {"config.json", "generation_config.json", "adapter_config.json"});
    std::string_view previous, key;
    for (const std::string_view word : words_of(text.text())) {
      if (std::string_view(word.end(), text.text().end()).starts_with("\":")) key = word;
      if (is_settings) {
        settings_.emplace(word, key);
      } else {
        (is_card ? shown_ : used_).emplace(word);
      }
      if (is_code) in_code_.emplace(word.substr(word.rfind('.') + 1));  // As in `config.glyph_file`.
      if (name == "modules.json" || name == "router_config.json") listed_.emplace(word);
      if (is_code && is_one_of(previous, {"from", "import"}) && word.starts_with('.')) add_modules(word);
      if (is_code && previous == "." && word == "import") continue;  // As in `from . import layers`.
      if (is_code && previous == ".") add_modules(word);
      if (!is_code && !is_card) add_modules(word.substr(0, word.rfind('.') + 1));  // As in `modeling_own.OwnModel`.
      previous = word;
    }
  }

  bool names_file(const fs::path& name) const {
    // Code may open these too, but they are its user's.
    if (matches(name, {"*secret*", "*credential*", "*token.*", "*key.*", "*.key", "*.pem", "*.env"})) return false;
    if (name.extension() == ".py") return modules_.contains(name.stem());
    if (is_used(name)) return name.has_extension();  // A name with none is just a word.
    return shown_.contains(name) && matches(name, {"*.md", "*.pdf", "*.png", "*.jp*g", "*.svg", "*.gif", "*.webp"});
  }

  bool names_folder(const fs::path& name) const {
    return is_used(name) || shown_.contains(name) || modules_.contains(name);
  }

  bool lists_module(const fs::path& name) const { return listed_.contains(name); }

 private:
  /// Training scripts leave their arguments in a config, such as `train_file`. Only what code looks up is the model's.
  bool is_used(const std::string& name) const {
    const auto [first, last] = settings_.equal_range(name);
    return used_.contains(name) ||
           std::any_of(first, last, [&](const auto& setting) { return in_code_.contains(setting.second); });
  }

  void add_modules(std::string_view dotted) {
    for (const std::string_view part : name_parts(dotted)) modules_.emplace(part);
  }

  std::multimap<std::string, std::string> settings_;  ///< Each word of the model's configs, with its key.
  std::set<std::string> in_code_;                     ///< Names and attributes.
  std::set<std::string> used_;                        ///< By code, and the configs of tokenizers and processors.
  std::set<std::string> listed_;                      ///< By sentence-transformers' lists of modules.
  std::set<std::string> shown_;                       ///< By model cards.
  std::set<std::string> modules_;                     ///< Of Python.
};

class FolderSorter {
 public:
  explicit FolderSorter(const Checkpoint& checkpoint)
      : checkpoint_(checkpoint), root_(fs::canonical(checkpoint.path())) {
    list({}, Holds::own_files);
    undecided_.erase(checkpoint.index_path().filename());
    for (const SafetensorsFile& shard : checkpoint.shards()) undecided_.erase(shard.path.filename());
  }

  CompanionFiles sort() {
    // A file that is kept may name more. Folders wait until no file does, since a mention changes what they hold.
    while (take_files() || take_folders()) continue;
    for (const auto& [path, holds] : undecided_) {
      const std::string_view reason = obstacle(path, holds);
      if (path == "config.json" || (path == path.filename() && is_adapter_file(path) && !reason.empty())) {
        fail("the model needs {}, which is {}; put the file itself there", (checkpoint_.path() / path).string(),
             reason);
      }
      files_.left_out.push_back({path, reason.empty() ? "not known to be the model's" : reason});
    }
    std::ranges::sort(files_.kept);
    return std::move(files_);
  }

 private:
  /// What may be taken from a folder. Each includes those before it.
  enum class Holds { named_files, own_files, weights };

  void list(const fs::path& folder, Holds holds) {
    for (const fs::directory_entry& entry : fs::directory_iterator(root_ / folder)) {
      undecided_.emplace(folder / entry.path().filename(), holds);
    }
  }

  bool leads_out(const fs::path& link) const {
    const fs::path target = fs::canonical(link);
    // A way out of the folder starts with `..`, which counts as hidden.
    return std::ranges::any_of(target.lexically_relative(root_), is_hidden) && !is_hub_blob(target, root_);
  }

  /// Why it stays behind, whatever names it, or nothing.
  std::string_view obstacle(const fs::path& path, Holds holds) const {
    const fs::path name = path.filename();
    const fs::directory_entry entry(root_ / path);
    std::error_code unreadable;
    if (is_hidden(name)) return "hidden";
    if (!entry.is_symlink() && entry.is_directory(unreadable)) {
      const bool is_copy = matches(name, {"onnx", "openvino", "coreml", "checkpoint-*", "*.partial-*"}) ||
                           std::ranges::any_of(fs::directory_iterator(entry, unreadable), [](const fs::path& file) {
                             return file.filename().native().starts_with(packed_file_prefix);
                           });
      return is_copy ? "another copy of the model" : "";
    }
    if (!entry.is_regular_file(unreadable)) return entry.is_symlink() ? "a link to no file" : "not a file";
    if (entry.is_symlink() && leads_out(entry)) return "a link out of the model's files";
    if (holds_weights(name) && holds != Holds::weights && !is_adapter_file(name)) return "other weights";
    return std::ranges::count(quant_config_files, path) > 0 ? "a quantisation that the copy lacks" : "";
  }

  bool is_wanted(const fs::path& name, Holds holds) const {
    if (mentions_.names_file(name) || (name == "__init__.py" && holds == Holds::named_files)) return true;
    if (holds == Holds::named_files) return false;
    return is_config_file(name) || is_tokenizer_file(name) || is_code_file(name) || is_card_or_licence(name) ||
           is_adapter_file(name) ||
           (holds == Holds::weights &&
            matches(name, {"*_config.json", "*.safetensors", "pytorch_model*.bin", "*.index.json"}));
  }

  /// A part has weights of its own: a module of sentence-transformers, such as `2_Dense`, or a model of another type.
  /// One of the same type is a copy.
  bool is_part(const fs::path& folder) const {
    if (mentions_.lists_module(folder.filename())) return true;
    const std::string type = model_type_in(root_ / folder / "config.json");
    return type.empty() ? matches(folder.filename(), {"[0-9]_[a-z]*"})
                        : type != model_type_in(checkpoint_.config_path());
  }

  static std::string model_type_in(const fs::path& config) try {
    return config_model_type(config);
  } catch (const Error&) {
    return {};  // There is none, or it is another program's.
  }

  std::optional<Holds> contents_of(const fs::path& folder, Holds parent) const {
    if (parent != Holds::named_files) {
      std::error_code unreadable;
      const auto has = [&](const char* name) { return fs::exists(root_ / folder / name, unreadable); };
      if (is_part(folder)) return Holds::weights;
      if (matches(folder.filename(), {"*tokenizer", "additional_chat_templates", "custom_generate", "licen[cs]es"}) ||
          (has("adapter_config.json") && !has("config.json"))) {
        return Holds::own_files;
      }
    }
    return mentions_.names_folder(folder.filename()) ? std::optional(Holds::named_files) : std::nullopt;
  }

  bool take_files() {
    return std::erase_if(undecided_, [&](const auto& entry) {
             const auto& [path, holds] = entry;
             if (!is_wanted(path.filename(), holds) && path != "custom_generate/generate.py") return false;
             if (!obstacle(path, holds).empty() || fs::is_directory(root_ / path)) return false;
             files_.kept.push_back(path);
             mentions_.read(root_ / path);
             return true;
           }) > 0;
  }

  bool take_folders() {
    std::map<fs::path, Holds> folders;
    for (const auto& [path, holds] : undecided_) {
      if (!obstacle(path, holds).empty() || !fs::is_directory(root_ / path)) continue;
      if (const std::optional<Holds> contents = contents_of(path, holds)) folders[path] = *contents;
    }
    for (const auto& [folder, holds] : folders) {
      undecided_.erase(folder);
      list(folder, holds);
    }
    return !folders.empty();
  }

  const Checkpoint& checkpoint_;
  fs::path root_;
  std::map<fs::path, Holds> undecided_;  ///< With what its folder holds.
  Mentions mentions_;
  CompanionFiles files_;
};

}  // namespace

CompanionFiles companion_files(const Checkpoint& checkpoint) try {
  return checkpoint.is_folder() ? FolderSorter(checkpoint).sort() : CompanionFiles{};
} catch (const fs::filesystem_error& error) {
  fail_on(error);
}

}  // namespace nmgen
