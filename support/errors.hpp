// How the library fails and warns.
#pragma once

#include <utility>

#include <fmt/core.h>

#include "nmgen/error.hpp"

namespace nmgen {

template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> message, Arguments&&... arguments) {
  throw Error(fmt::format(message, std::forward<Arguments>(arguments)...));
}

/// Returns `work()`. If that fails, puts `context` in front of the message.
template <class Work>
decltype(auto) with_context(std::string_view context, Work&& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail("{}: {}", context, error.what());
  }
}

/// Passes `message` to the handler of `set_warning_handler`.
void warn(std::string_view message);

}  // namespace nmgen
