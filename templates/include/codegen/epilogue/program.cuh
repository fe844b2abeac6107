// Runs an epilogue over a warp's strip, a fragment at a time.
//
// `Epilogue::apply` is the program for one element. Its first parameters are the sums, and each later one is a port:
// an operand, an output, a reduction or a rotation. A port's Reader serves one strip. It is asked for the values of
// each fragment, once and in order. If it has `take`, it is then given them back, as the program has left them.
//
// A program that reads a neighbouring column, or a block's reduction, cannot finish an element until it has seen the
// others. So it runs over each group of columns in several passes, and each port belongs to one of them. What a port
// takes in its pass can be read from the next. The compiler drops whatever a pass computes and does not use, and
// computes once what two passes share.
#pragma once

#include <codegen/strip.cuh>

namespace codegen {

// Which sums make column n of the output.
enum class Pairing {
  kNone,         // acc
  kHalves,       // gate and up, which are loaded as two matrices
  kInterleaved,  // acc[2 * n] and acc[2 * n + 1]
};

// What an epilogue needs in one warp: groups of Count adjacent columns of the output, with all of their sums.
template <int Count, Pairing How = Pairing::kNone>
struct Together {
  static constexpr int kCount = Count, kSums = How == Pairing::kNone ? 1 : 2;
  static constexpr int kMatrices = How == Pairing::kHalves ? 2 : 1;
  static_assert(Count % 8 == 0);
};

// A reduction or a rotation, as the program sees it: it gives its own element's term, and gets what comes of them all.
struct Exchange {
  float result, term;

  __device__ float operator()(float own) { return term = own, result; }
};

// A Reader that has much to load, or a load to wait for, does so in `prepare(step)`. A mainloop may spread these steps
// along K, where they cost nothing, and where the SMs do not all ask memory for a tile of operands at once.
constexpr int kPreparingSteps = 7;

// A port of a pass other than the first.
template <int Pass, class Port>
struct InPass : Port {
  static constexpr int kPass = Pass;
};

template <int Pass, class Port>
__device__ InPass<Pass, Port> in_pass(const Port& port) {
  return {port};
}

namespace detail {

template <class Port, class = void>
constexpr int kPassOf = 0;
template <class Port>
constexpr int kPassOf<Port, cute::void_t<decltype(Port::kPass)>> = Port::kPass;

// A port that takes values says what it needs of a strip.
enum class Takes { kNothing, kFragments, kStrips };

template <class Port, class = void>
constexpr Takes kTakes = Takes::kNothing;
template <class Port>
constexpr Takes kTakes<Port, cute::void_t<decltype(Port::kNeedsStrips)>> =
    Port::kNeedsStrips ? Takes::kStrips : Takes::kFragments;

// One port, during one group of Fragments fragments.
template <class Port, class Reader, int Fragments>
struct Group {
  using Values = decltype(cute::declval<Reader&>()(0));
  static constexpr bool kWrites = kTakes<Port> != Takes::kNothing;
  static constexpr bool kIsMatrix = cute::is_same_v<Values, Fragment>;
  static constexpr int kFirstRead = kPassOf<Port> + kWrites;

  Reader& reader;
  Values held[Fragments];

  template <int Pass>
  __device__ Values read(int fragment) {
    if constexpr (Pass < kFirstRead) return {};
    if constexpr (Pass == kFirstRead) held[fragment % Fragments] = reader(fragment);
    if constexpr (Pass >= kFirstRead) return held[fragment % Fragments];
  }

  template <int Pass, class Store>
  __device__ void give_back(int fragment, const Values& values, Store& store) {
    if constexpr (kWrites && Pass == kPassOf<Port> && kIsMatrix) held[fragment % Fragments] = values;
    if constexpr (kWrites && Pass == kPassOf<Port> && !kIsMatrix) reader.take(fragment, values, store);
  }

  template <class Store>
  __device__ void write(int fragment, Store& store) {
    if constexpr (kWrites && kIsMatrix) reader.take(fragment, held[fragment % Fragments], store);
  }
};

template <class Reader, class = void>
constexpr bool kPrepares = false;
template <class Reader>
constexpr bool kPrepares<Reader, cute::void_t<decltype(&Reader::prepare)>> = true;

// The registers that it has filled by the end of the mainloop, where those are many.
template <class Reader, class = void>
constexpr int kHeldRegistersOf = 0;
template <class Reader>
constexpr int kHeldRegistersOf<Reader, cute::void_t<decltype(Reader::kHeldRegisters)>> = Reader::kHeldRegisters;

}  // namespace detail

template <class... Readers>
__device__ void prepare(int step, Readers&... readers) {
  const auto one = [&](auto& reader) {
    if constexpr (detail::kPrepares<cute::remove_cvref_t<decltype(reader)>>) reader.prepare(step);
  };
  (one(readers), ...);
}

template <class... Readers>
__device__ void prepare_at_once(Readers&... readers) {
  CUTE_UNROLL
  for (int step = 0; step < kPreparingSteps; ++step) prepare(step, readers...);
}

// Out is the port of the main output, which takes what `apply` returns in the last pass.
template <class Epilogue, class Out, class... Ports>
class Program {
  static constexpr int kGroup = Epilogue::Columns::kCount / 8, kLastPass = detail::kPassOf<Out>;

 public:
  static constexpr bool kFinishesFragments = kGroup == 1 && ((detail::kTakes<Ports> != detail::Takes::kStrips) && ...);

  // The sums lie slice by slice. Where there are two, a slice has all of the first and then all of the second.
  template <class Strip, class Store, class Write, class... Readers>
  static __device__ void run(const Fragment* sums, Store& store, const Write& write, Readers&... readers) {
    static_assert(Strip::kMmaN % kGroup == 0, "a strip must hold whole groups of columns");
    CUTE_UNROLL
    for (int first = 0; first < Strip::kFragments; first += kGroup) {
      run_from<0, Strip::kMmaN>(first, sums, store, write, detail::Group<Ports, Readers, kGroup>{readers}...);
    }
  }

 private:
  template <int Pass, int Width, class Store, class Write, class... Groups>
  static __device__ void run_from(int first, const Fragment* sums, Store& store, const Write& write,
                                  Groups&&... groups) {
    Fragment results[kGroup];
    CUTE_UNROLL
    for (int offset = 0; offset < kGroup; ++offset) {
      const int fragment = first + offset;
      const Fragment* sum = sums + fragment / Width * Width * Epilogue::Columns::kSums + fragment % Width;
      [&](auto... ports) {
        Fragment& result = results[offset];
        CUTE_UNROLL
        for (int i = 0; i < 4; ++i) {
          if constexpr (Epilogue::Columns::kSums == 2) {
            result.values[i] = Epilogue::apply(sum->values[i], sum[Width].values[i], ports.values[i]...);
          } else {
            result.values[i] = Epilogue::apply(sum->values[i], ports.values[i]...);
          }
        }
        (groups.template give_back<Pass>(fragment, ports, store), ...);
      }(groups.template read<Pass>(fragment)...);
    }
    // Matrices are written once the whole group is done, when its sums have left room in the registers.
    if constexpr (Pass == kLastPass) {
      CUTE_UNROLL
      for (int offset = 0; offset < kGroup; ++offset) {
        write(first + offset, results[offset]);
        (groups.write(first + offset, store), ...);
      }
    }
    if constexpr (Pass < kLastPass) run_from<Pass + 1, Width>(first, sums, store, write, groups...);
  }
};

}  // namespace codegen
