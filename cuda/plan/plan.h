// A plan is a value: the launches that answer one call. Making it needs no GPU and has no effects.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "ffi/scratch.h"
#include "plan/overrides.h"
#include "runtime/device.h"
#include "runtime/tensor_map.h"

namespace jax_norms {

struct Launch : LaunchShape {
  const void* kernel;
  std::vector<void*> arguments;
  std::vector<TensorMap*> tensor_maps;  // Those among the arguments.
  std::shared_ptr<void> storage;        // Of the arguments.
};

struct Plan {
  const char* family;
  const char* reason;
  std::vector<Launch> launches;
  int64_t scratch_bytes;             // Those that the launches use.
  const char* xla_reason = nullptr;  // Why XLA would be quicker than this plan, if it would.
};

// Why a family cannot run a problem, or kPlanned.
using Refusal = const char*;
constexpr Refusal kPlanned = nullptr;

// Names of a call's features, with spaces between them. A call has a feature for each buffer that
// is present and each option with an unusual value, and perhaps `segments`, `float64` or
// `mixed_dtypes`.
using Features = std::string_view;

class Planner;

// One way to run an op. A call goes to it only if it lists all of that call's features, so no
// kernel can ignore an operand that was added later.
template <typename Problem>
struct Family {
  const char* name;
  Features needs;
  Features takes;  // Beyond those, and those that the handler names for all families.
  Refusal (*plan)(const Problem&, Planner&);
};

// A line of the policy.
template <typename Problem>
struct Rule {
  const Family<Problem>& family;
  bool pays;
  const char* reason;
};

// Holds what a plan depends on besides the problem, and collects its launches.
class Planner {
 public:
  template <typename... Arguments>
  void launch(void (*kernel)(Arguments...), LaunchShape shape,
              const std::type_identity_t<Arguments>&... arguments) {
    require(shape.blocks < int64_t{1} << 31, "the input needs more than 2^31 - 1 blocks");
    const auto copies = std::make_shared<std::tuple<Arguments...>>(arguments...);
    Launch& launch = launches.emplace_back(Launch{shape, reinterpret_cast<const void*>(kernel)});
    launch.storage = copies;
    const auto add = [&]<typename T>(T& copy) {
      launch.arguments.push_back(&copy);
      if constexpr (std::is_same_v<T, TensorMap>) launch.tensor_maps.push_back(&copy);
    };
    std::apply([&](auto&... copy) { (add(copy), ...); }, *copies);
  }

  // Adds the family's launches, or else says why it cannot run and leaves all as it was.
  template <typename Problem>
  std::optional<std::string> try_family(const Family<Problem>& family, const Problem& problem) {
    if (auto refusal = check_features(family.needs, family.takes)) return refusal;
    const auto before = std::pair(launches.size(), scratch);
    const Refusal refusal = family.plan(problem, *this);
    if (refusal == kPlanned) return std::nullopt;
    launches.resize(before.first);
    scratch = before.second;
    return refusal;
  }

  // The plan of the first family that pays and can run, or else of the forced one.
  template <typename Problem>
  Plan first_of(const Problem& problem, std::initializer_list<Rule<Problem>> rules) {
    std::string refusals;
    for (const auto& [family, pays, reason] : rules) {
      if (forced ? *forced != family.name : !pays) continue;
      const auto refusal = try_family(family, problem);
      if (!refusal)
        return {family.name, forced ? "it is forced" : reason, std::move(launches), scratch.used()};
      refusals +=
          (refusals.empty() ? "" : "; ") + (family.name + (" cannot run, because " + *refusal));
    }
    throw std::invalid_argument(refusals.empty() ? "it has no family named " + forced.value()
                                                 : refusals);
  }

  Device device;
  Knobs knobs;
  std::optional<std::string> forced;
  DataTypes dtypes;
  std::vector<std::string_view> features;
  Features common;
  Scratch scratch;
  std::vector<Launch> launches;

 private:
  std::optional<std::string> check_features(Features needs, Features takes) const;
};

}  // namespace jax_norms
