// Lets the tuner and the tests replace the choices of a launch plan. Plans derive their geometry
// from these choices, so an override changes the speed or fails the launch, and nothing else.
#pragma once

#include <map>
#include <string>

namespace jax_norms {

// `chosen`, unless "<kernel>.<knob>" is overridden.
int tuned(const char* kernel, const char* knob, int chosen);

// Replaces all overrides, for the whole process. Values are positive.
void override_plans(std::map<std::string, int> overrides);

}  // namespace jax_norms
