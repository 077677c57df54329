#define CATCH_CONFIG_EXTERNAL_INTERFACES
#include "tests/support/skip.hpp"

#include <iostream>
#include <map>

#include "tests/support/catch.hpp"

namespace {

std::map<std::string, std::string> skip_reasons;

#if CATCH_VERSION_MAJOR >= 3
using Listener = Catch::EventListenerBase;
#else
using Listener = Catch::TestEventListenerBase;
#endif

struct SkipReport : Listener {
  using Listener::Listener;

  void testRunEnded(const Catch::TestRunStats& stats) override {
    if (skip_reasons.empty()) return;
    const auto& tests = stats.totals.testCases;
    // ctest looks for "Skipped all", and then disregards the exit status.
    const bool are_all = tests.failed == 0 && skip_reasons.size() == tests.total();
    std::cout << "Skipped " << (are_all ? "all" : std::to_string(skip_reasons.size()) + " of") << ' ' << tests.total()
              << " tests:\n";
    for (const auto& [test, reason] : skip_reasons) std::cout << "  " << test << ": " << reason << '\n';
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(SkipReport)

void skip(std::string_view reason) {
  const std::string test = Catch::getResultCapture().getCurrentTestName();
  if (skip_reasons.emplace(test, reason).second) std::cout << "Skipping '" << test << "': " << reason << '\n';
}
