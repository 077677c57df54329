#include "formats/graph/column_names.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>

#include "support/text.hpp"

namespace nmgen {
namespace {

/// Names for the two ends of an edge that go together.
struct Family {
  std::vector<std::string_view> sources;
  std::vector<std::string_view> targets;
  bool is_label = false;  ///< They could as well label a matrix's columns, and say little as part of a longer name.
};

const std::array<Family, 9> families = {{
    {{"source", "src", "origin"}, {"target", "tgt", "dst", "dest", "destination"}},
    {{"from"}, {"to"}},
    {{"sender"}, {"receiver", "recipient"}},
    {{"citing"}, {"cited"}},
    {{"follower"}, {"followee", "followed"}},
    {{"startid", "startnode", "startvertex"}, {"endid", "endnode", "endvertex"}},
    {{"node1", "id1", "vertex1"}, {"node2", "id2", "vertex2"}, true},
    {{"nodea", "vertexa"}, {"nodeb", "vertexb"}, true},
    {{"u"}, {"v"}, true},
}};

const Words id_words = {"ids", "nid", "idx", "id", "index", "nodes", "node", "vertex", "s"};
const Words row_number_names = {"", "index", "idx", "edgeid", "eid", "rowid", "rowname", "rownames"};
const Words attribute_words = {
    "attr",     "capacity", "category", "class",   "cost",     "count",  "created",  "date",      "datetime", "day",
    "degree",   "distance", "epoch",    "feature", "label",    "length", "month",    "port",      "rating",   "rel",
    "relation", "score",    "sign",     "since",   "snapshot", "step",   "time",     "timestamp", "timeset",  "ts",
    "type",     "unixtime", "value",    "weight",  "year",     "amount", "duration", "timestep"};

/// A header may be a megabyte of names, and this many that could each be a source already leave the choice open.
constexpr size_t most_candidates = 16;

/// One reading of a column's name as an end of an edge.
struct End {
  int column;
  const Family* family;
  std::string_view rest;
  bool is_clear;  ///< The word is the whole name or its first word, and no accident of spelling as in `total`.
};

using Side = std::vector<std::string_view> Family::*;

void add_ends(std::vector<End>& ends, const ColumnName& name, int column, Side side) {
  for (const Family& family : families) {
    for (const std::string_view word : family.*side) {
      const std::optional<std::string_view> rest = name.beside(word);
      if (!rest || (word.size() == 1 && !rest->empty())) continue;
      ends.push_back({column, &family, *rest, rest->empty() || (!family.is_label && name.starts_with_word(word))});
    }
  }
}

std::vector<End> ends_in(const ColumnNames& names, Side side) {
  std::vector<End> ends;
  for (int column = 0; column < std::ssize(names); ++column) {
    if (!names[column].is_attribute()) add_ends(ends, names[column], column, side);
  }
  // Accidents of spelling go last, so that they crowd out nothing.
  std::stable_partition(ends.begin(), ends.end(), [](const End& end) { return end.is_clear; });
  if (ends.size() > most_candidates) ends.resize(most_candidates);
  return ends;
}

/// The lower, the better their claim. `from` and `to` could be times, so `source` and `target` come before them.
std::optional<int> rank_of(const End& source, const End& target) {
  if (source.column == target.column) return {};
  if (source.family == target.family && source.rest == target.rest) {
    return source.family == families.data() && source.rest.empty() ? 0 : 1;
  }
  const bool is_label = source.family->is_label || target.family->is_label;
  return source.is_clear && target.is_clear && !is_label ? std::optional(2) : std::nullopt;
}

bool names_an_end(const ColumnName& name, Side side) {
  std::vector<End> ends;
  add_ends(ends, name, 0, side);
  return std::ranges::any_of(ends, [](const End& end) { return end.is_clear && !end.family->is_label; });
}

}  // namespace

ColumnName::ColumnName(std::string_view cell) : text_(lower_case(cell)) {
  const auto is_punctuation = [](unsigned char letter) { return letter < 128 && std::isalnum(letter) == 0; };
  unsigned char last = ' ';
  for (size_t place = 0; place < cell.size(); last = cell[place++]) {
    const unsigned char letter = cell[place];
    if (is_punctuation(letter)) continue;
    const bool is_new_word = is_punctuation(last) || (std::isupper(letter) != 0 && std::islower(last) != 0) ||
                             (std::isdigit(letter) == 0) != (std::isdigit(last) == 0);
    (is_new_word ? words_.emplace_back() : words_.back()) += text_[place];
  }
  std::erase_if(text_, is_punctuation);
}

bool ColumnName::numbers_rows() const {
  return is_one_of(text_, row_number_names) || (starts_with_word("unnamed") && words_.size() > 1 && words_[1] == "0");
}

bool ColumnName::is_attribute() const {
  if (numbers_rows()) return true;
  return std::ranges::any_of(words_, [](std::string_view word) {
    return is_one_of(word, attribute_words) ||
           (word.ends_with('s') && is_one_of(word.substr(0, word.size() - 1), attribute_words));
  });
}

std::optional<std::string_view> ColumnName::beside(std::string_view word) const {
  const auto without_id_words = [](std::string_view text) {
    for (const std::string_view id : id_words) {
      if (text.ends_with(id)) text.remove_suffix(id.size());
    }
    return text;
  };
  const std::string_view whole = text_;
  if (whole.starts_with(word)) return without_id_words(whole.substr(word.size()));
  for (const std::string_view stem : {whole, without_id_words(whole)}) {
    if (stem.ends_with(word)) return without_id_words(stem.substr(0, stem.size() - word.size()));
  }
  return {};
}

std::vector<IdColumns> named_pairs(const ColumnNames& names) {
  const std::vector<End> targets = ends_in(names, &Family::targets);
  std::map<int, std::vector<IdColumns>> by_rank;
  for (const End& source : ends_in(names, &Family::sources)) {
    for (const End& target : targets) {
      const std::optional<int> rank = rank_of(source, target);
      if (!rank) continue;
      const IdColumns pair{source.column, target.column, !source.family->is_label};
      if (std::ranges::count(by_rank[*rank], pair) == 0) by_rank[*rank].push_back(pair);
    }
  }
  return by_rank.empty() ? std::vector<IdColumns>() : by_rank.begin()->second;
}

bool names_a_source(const ColumnName& name) { return names_an_end(name, &Family::sources); }
bool names_a_target(const ColumnName& name) { return names_an_end(name, &Family::targets); }

}  // namespace nmgen
