// The arithmetic that an exported launcher does on sizes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <numeric>

namespace codegen::host {

// These round down. A divisor is only 0 where the result is not used.
inline int64_t floor_div(int64_t x, int64_t y) { return y ? x / y - (x % y != 0 && (x < 0) != (y < 0)) : 0; }
inline int64_t floor_mod(int64_t x, int64_t y) { return x - floor_div(x, y) * y; }

inline int64_t gcd(std::initializer_list<int64_t> all) {
  return std::accumulate(all.begin(), all.end(), int64_t(0), std::gcd<int64_t, int64_t>);
}

inline int64_t bit_length(int64_t x) { return x ? 1 + bit_length(x / 2) : 0; }

// What the cost model chose. A row is a key and then its value, and stands for all keys since the row before.
template <size_t Rows, size_t Columns>
int64_t look_up(const int64_t (&table)[Rows][Columns], const std::array<int64_t, Columns - 1>& key) {
  const auto before = [&](const int64_t* row) {
    return std::lexicographical_compare(row, row + key.size(), key.begin(), key.end());
  };
  return (*std::partition_point(table, table + Rows - 1, before))[Columns - 1];
}

}  // namespace codegen::host
