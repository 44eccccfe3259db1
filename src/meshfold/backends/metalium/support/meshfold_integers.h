// Integer arithmetic as meshfold's index expressions define it.
#pragma once
#include <cstdint>

constexpr int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
constexpr int32_t most(int32_t a, int32_t b) { return a < b ? b : a; }
constexpr int32_t floor_div(int32_t a, int32_t b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
constexpr int32_t floor_mod(int32_t a, int32_t b) { return b ? a - floor_div(a, b) * b : 0; }
