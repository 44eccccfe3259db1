// Integer arithmetic as meshfold's index expressions define it. What is looked up has 64 bits, and all else 32.
#pragma once
#include <cstdint>

template <typename A, typename B>
constexpr auto least(A a, B b) { return a < b ? a : b; }

template <typename A, typename B>
constexpr auto most(A a, B b) { return a < b ? b : a; }

template <typename A, typename B>
constexpr auto floor_div(A a, B b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }

template <typename A, typename B>
constexpr auto floor_mod(A a, B b) { return b ? a - floor_div(a, b) * b : 0; }

// What a lookup past its table gives. It is outside every tensor.
constexpr int64_t OUTSIDE = int64_t(1) << 40;

// A table that each core keeps a copy of in L1.
struct HeldTable {
    uint32_t address;
    int32_t size;

    int64_t operator()(int64_t offset) const {
        return offset < 0 || offset >= size ? OUTSIDE : reinterpret_cast<volatile int32_t*>(address)[offset];
    }
};
