// Before attention's backward pass: two numbers for each query. One is its log-sum-exp in base 2. The other is the mean
// gradient of its weights, which is the output times its gradient. A second launch finds the gradient of any sinks.
#pragma once

#include <codegen/any_type.cuh>
#include <codegen/attention/scheduler.hpp>
#include <codegen/dependency.cuh>

namespace codegen::query_totals {

constexpr int kThreads = 256, kTeam = 8;  // lanes that share a query
constexpr float kLog2E = 1.4426950408889634f;

struct Rows {
  const void* data;
  int64_t batch_stride, head_stride, row_stride;

  __device__ int64_t at(int batch, int head, int query) const {
    return batch * batch_stride + head * head_stride + query * row_stride;
  }
};

struct Queries {
  int batches, heads, queries, columns;  // a packed batch counts as one
  AnyType type;
  float2* totals;  // [batch][head][query]
};

struct Sinks {
  const void* data;
  AnyType type;
  int64_t stride;
  float* gradients;  // absent in the first launch
  int64_t gradient_stride;
  int sequences;  // of a packed batch
};

// What a chained kernel needs cleared. Either may be absent.
struct Clearing {
  int* words;
  int count;
  Rows dq;  // in which some query may see no key
  int columns;
};

// The rows of `out`, `dq` and `dout` start on 16 bytes. `dlse` may be absent.
__device__ __forceinline__ void find_totals(const Rows& out, const Rows& dout, const Rows& lse, const Rows& dlse,
                                            const Queries& in, const Clearing& clearing) {
  for (unsigned i = blockIdx.x * kThreads + threadIdx.x; i < clearing.count; i += gridDim.x * kThreads) {
    clearing.words[i] = 0;
  }
  const unsigned count = in.batches * in.heads * in.queries, lane = threadIdx.x % kTeam;
  for (unsigned first = blockIdx.x * (kThreads / kTeam); first < count; first += gridDim.x * (kThreads / kTeam)) {
    const unsigned index = min(first + threadIdx.x / kTeam, count - 1);
    const int query = index % in.queries, head = index / in.queries % in.heads, batch = index / in.queries / in.heads;
    float mean = 0;
#pragma unroll 4
    for (int column = lane * kRun; column < in.columns; column += kTeam * kRun) {
      const Run x = in.type.read_run(out.data, out.at(batch, head, query) + column);
      const Run y = in.type.read_run(dout.data, dout.at(batch, head, query) + column);
      for (int i = 0; i < kRun; ++i) mean = fmaf(x.values[i], y.values[i], mean);
    }
    for (int column = lane * 8; column < clearing.columns; column += kTeam * 8) {
      const short* row = static_cast<const short*>(clearing.dq.data) + clearing.dq.at(batch, head, query);
      *reinterpret_cast<uint4*>(const_cast<short*>(row) + column) = {};
    }
    for (int step = 1; step < kTeam; step *= 2) mean += __shfl_xor_sync(~0u, mean, step);
    if (lane != 0) continue;
    const auto read = [&](const Rows& x) { return static_cast<const float*>(x.data)[x.at(batch, head, query)]; };
    const float infinity = __uint_as_float(0x7F800000), log_sum = read(lse);
    // A query that sees nothing has weights of 0, whatever its scores.
    in.totals[index] =
        log_sum == -infinity ? float2{infinity, 0} : float2{kLog2E * log_sum, mean - (dlse.data ? read(dlse) : 0)};
  }
}

// A sink is a key whose value is zeros. A block takes a head at a time, and adds in a fixed order.
__device__ __forceinline__ void find_sinks(const Queries& in, const Sinks& sinks, const attention::Indices& starts) {
  __shared__ float of_warps[kThreads / 32];
  const int begin = starts.data ? attention::clamped(starts[0], 0, in.queries) : 0;
  const int length =
      (starts.data ? attention::clamped(starts[sinks.sequences], begin, in.queries) : in.queries) - begin;
  for (int head = blockIdx.x; head < in.heads; head += gridDim.x) {
    const float sink = kLog2E * sinks.type.read(sinks.data, head * sinks.stride);
    float sum = 0;
    for (int index = threadIdx.x; index < in.batches * length; index += kThreads) {
      const float2 total = in.totals[(index / length * in.heads + head) * in.queries + begin + index % length];
      sum = fmaf(-exp2f(sink - total.x), total.y, sum);
    }
    for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    for (int warp = 1; warp < kThreads / 32; ++warp) sum += of_warps[warp];
    if (threadIdx.x == 0) sinks.gradients[head * sinks.gradient_stride] = sum;
  }
}

}  // namespace codegen::query_totals
