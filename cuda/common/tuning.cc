#include "common/tuning.h"

#include <atomic>
#include <mutex>

#include "common/error.h"

namespace jax_norms {
namespace {

std::atomic<bool> any_overrides = false;
std::mutex mutex;
std::map<std::string, int> current;

}  // namespace

int tuned(const char* kernel, const char* knob, int chosen) {
  if (!any_overrides) return chosen;
  std::lock_guard lock(mutex);
  const auto found = current.find(std::string(kernel) + "." + knob);
  return found == current.end() ? chosen : found->second;
}

void override_plans(std::map<std::string, int> overrides) {
  for (const auto& [name, value] : overrides) require(value > 0, "overrides must be positive");
  std::lock_guard lock(mutex);
  current = std::move(overrides);
  any_overrides = !current.empty();
}

}  // namespace jax_norms
