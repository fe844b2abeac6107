// Counts a finished strip in among those that share its rows, for the reductions into [m]. If it is the last, it has
// each of those ports reduce the rows. For a program with no such port, all of this is empty.
//
// An arrival takes two round trips to L2, so it comes in steps that a skeleton can put under other work.
#pragma once

#include <codegen/arrivals.cuh>

namespace codegen {

namespace detail {

template <class Port, class = void>
constexpr bool kSharesRows = false;
template <class Port>
constexpr bool kSharesRows<Port, cute::void_t<decltype(Port::kSharesRows)>> = true;

}  // namespace detail

template <class Strip, class... Ports>
class RowArrival {
  static constexpr bool kNeeded = (detail::kSharesRows<Ports> || ...);

 public:
  // The strip has written its results.
  __device__ void note(const Strip& strip) { strip_ = strip, pending_ = kNeeded; }

  __device__ void start(const Ports&... ports) {
    if constexpr (kNeeded) {
      const auto& sharers = sharers_of(ports...);
      if (pending_ && sharers.count > 1) before_ = sharers.arrivals(strip_).start_arrival();
    }
  }

  __device__ void finish(const Ports&... ports) {
    if constexpr (kNeeded) {
      const auto& sharers = sharers_of(ports...);
      if (pending_ && sharers.count > 1 && sharers.arrivals(strip_).was_last(before_, sharers.strips)) {
        (reduce_rows(ports), ...);
      }
      pending_ = false;
    }
  }

 private:
  template <class First, class... Rest>
  static __device__ const auto& sharers_of(const First& first, const Rest&... rest) {
    if constexpr (detail::kSharesRows<First>)
      return first.sharers;
    else
      return sharers_of(rest...);
  }

  template <class Port>
  __device__ void reduce_rows(const Port& port) const {
    if constexpr (detail::kSharesRows<Port>) port.reduce_rows(strip_);
  }

  Strip strip_;
  uint64_t before_;
  bool pending_ = false;
};

}  // namespace codegen
