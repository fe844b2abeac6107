// Prepares a grouped product, in one block: finds where each group's rows lie, and lists its tiles.
//
// Rows that name their experts are sorted by counting. Their order within an expert varies from run to run, which no
// result depends on. Whatever the caller's arrays hold, everything written here is in bounds.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/grouped.hpp>
#include <codegen/int64.cuh>

namespace codegen::route {

constexpr int kThreads = 1024, kPerThread = 4;
constexpr int kMaxGroups = kThreads * kPerThread - 1;  // one more holds the rows that belong to none

// A matrix of int32 or int64.
struct Indices {
  const void* data;
  int wide, columns;
  int64_t row_stride, column_stride;

  __device__ int64_t operator[](unsigned index) const {
    const int64_t at = index / columns * row_stride + index % columns * column_stride;
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int*>(data)[at];
  }
};

struct Table {
  Band* bands;  // may be absent
  int* entries;
  int height;
};

// Replaces each thread's values by the combination of all those up to it, in the order of the threads. None is
// negative.
template <class Combine>
__device__ void scan(int (&values)[kPerThread], Combine combine) {
  __shared__ int of_warps[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto over_lanes = [&](int value) {
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0u, value, distance);
      if (lane >= distance) value = combine(value, before);
    }
    return value;
  };
  for (int i = 1; i < kPerThread; ++i) values[i] = combine(values[i - 1], values[i]);
  const int in_warp = over_lanes(values[kPerThread - 1]), lanes_before = __shfl_up_sync(~0u, in_warp, 1);
  __syncthreads();
  if (lane == 31) of_warps[warp] = in_warp;
  __syncthreads();
  const int warps_before = __shfl_sync(~0u, over_lanes(of_warps[lane]), warp - 1);
  const int before = combine(warp ? warps_before : 0, lane ? lanes_before : 0);
  for (int i = 0; i < kPerThread; ++i) values[i] = combine(before, values[i]);
}

// With `order`, each run of `repeats` rows has an expert in `indices`, and `order` gets the rows sorted by it.
// Without, `indices` holds where each group ends. Any `bounds` get where each group starts, and where the last ends.
__device__ __forceinline__ void run(const Indices& indices, int rows, int repeats, int groups, int* order, int* bounds,
                                    const Table (&tables)[2]) {
  __shared__ int cursors[kMaxGroups + 1];
  const int first = threadIdx.x * kPerThread;
  const auto add = [](int x, int y) { return x + y; };
  const auto for_each_row = [&](auto visit) {
#pragma unroll 4
    for (int row = threadIdx.x; row < rows; row += kThreads) {
      const int64_t expert = indices[unsigned(row) / repeats];
      visit(row, cursors[expert >= 0 && expert < groups ? expert : groups]);
    }
  };
  for (int i = 0; i < kPerThread; ++i) cursors[first + i] = 0;
  __syncthreads();
  wait_for_inputs();
  release_next_kernel();

  int ends[kPerThread];
  if (order) {
    for_each_row([](int, int& count) { atomicAdd(&count, 1); });
    __syncthreads();
    for (int i = 0; i < kPerThread; ++i) ends[i] = cursors[first + i];
    scan(ends, add);
  } else {
    for (int i = 0; i < kPerThread; ++i)
      ends[i] = first + i < groups ? max(int64_t(0), min(indices[first + i], int64_t(rows))) : rows;
    scan(ends, [](int x, int y) { return max(x, y); });
  }
  for (int i = 0; i < kPerThread; ++i) cursors[first + i] = ends[i];
  __syncthreads();

  int begins[kPerThread];
  for (int i = 0; i < kPerThread; ++i) begins[i] = first + i ? cursors[first + i - 1] : 0;
  for (int i = 0; i < kPerThread; ++i) {
    if (bounds && first + i <= groups) bounds[first + i] = begins[i];
  }
#pragma unroll
  for (const Table& table : tables) {
    if (!table.bands) continue;
    int entries[kPerThread];
    for (int i = 0; i < kPerThread; ++i) entries[i] = entries_for(ends[i] - begins[i], table.height);
    scan(entries, add);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int start = entries[i] - entries_for(ends[i] - begins[i], table.height);
      list_group(table.bands, start, first + i < groups ? first + i : -1, begins[i], ends[i], table.height);
    }
    if (threadIdx.x == kThreads - 1) *table.entries = entries[kPerThread - 1];
  }

  // The scans' barriers have kept this after every read of `cursors`.
  if (order) for_each_row([&](int row, int& end) { order[atomicSub(&end, 1) - 1] = row; });
}

}  // namespace codegen::route
