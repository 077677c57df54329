// Holds our declarations of NVIDIA's functions and constants against NVIDIA's own headers.
#pragma once

#include <string>
#include <type_traits>

#include "generator/compiler/nvidia_library.hpp"
#include "tests/support/catch.hpp"

/// As much of a type as decides how it is passed. A pointer to a number is written through, so that number's size
/// counts.
template <class Type>
std::string passing_of() {
  constexpr size_t bytes = sizeof(Type);  // NOLINT(bugprone-sizeof-expression): a pointer's own size is meant.
  using Pointee = std::remove_cv_t<std::remove_pointer_t<Type>>;
  std::string text = (std::is_floating_point_v<Type> ? "float" : "word") + std::to_string(bytes);
  if constexpr (std::is_pointer_v<Type> && (std::is_arithmetic_v<Pointee> || std::is_pointer_v<Pointee>)) {
    if (!std::is_same_v<Pointee, char>) text += "->" + passing_of<Pointee>();
  }
  return text;
}

template <class Result, class... Parameters>
std::string declaration_of(const std::string& name, Result (*)(Parameters...)) {
  return passing_of<Result>() + " " + name + (std::string() + ... + (" " + passing_of<Parameters>()));
}

template <nmgen::SymbolName Symbol, class... Parameters>
std::string declaration_of(nmgen::EntryPoint<Symbol, Parameters...>*) {
  return declaration_of(nmgen::EntryPoint<Symbol, Parameters...>::name, static_cast<int (*)(Parameters...)>(nullptr));
}

#define QUOTED(text) #text

/// The header's macros apply to `theirs`, and so choose the version of its symbol.
#define CHECK_ENTRY(ours, theirs)                                \
  CHECK(declaration_of(static_cast<decltype(ours)*>(nullptr)) == \
        declaration_of(QUOTED(theirs), static_cast<decltype(&(theirs))>(nullptr)))

#define CHECK_CONSTANT(ours, theirs) CHECK(static_cast<int>(ours) == static_cast<int>(theirs))
