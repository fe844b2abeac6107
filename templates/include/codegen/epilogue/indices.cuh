// Computed indices. Each is a function of a Position, is written as it is in the program, and says whether it varies
// along a row. That lets a port work out once, before the mainloop, all of an address that does not.
#pragma once

#include <codegen/epilogue/operands.cuh>
#include <codegen/functions.cuh>

namespace codegen {

// m. This and n are ports too, for a program that uses them as values.
struct RowIndex {
  static constexpr bool kByColumn = false;
  __device__ int64_t operator()(const Position& at) const { return unsigned(at.row); }

  template <class Strip>
  using Reader = RowReader<int64_t, Strip>;
};

// n. The batches of a convolution are its groups of channels, which lie side by side.
struct ColumnIndex {
  int batch_step = 0;

  static constexpr bool kByColumn = true;
  __device__ int64_t operator()(const Position& at) const { return unsigned(at.batch * batch_step + at.column); }

  template <class Strip>
  struct Reader {
    unsigned first;

    __device__ Reader(const ColumnIndex& n, const Strip& strip)
        : first(n(Position{strip.batch, 0, strip.column + fragment_column()})) {}

    __device__ Quad<int64_t> operator()(int fragment) const {
      const unsigned left = first + fragment % Strip::kMmaN * 8;
      return {{left, left + 1, left, left + 1}};
    }
  };
};

// e.
struct GroupIndex {
  static constexpr bool kByColumn = false;
  __device__ int64_t operator()(const Position& at) const { return unsigned(at.batch); }
};

struct ConstantIndex {
  int64_t value;

  static constexpr bool kByColumn = false;
  __device__ int64_t operator()(const Position&) const { return value; }
};

__device__ inline ConstantIndex as_index(int64_t value) { return {value}; }

template <class Index, bool = Index::kByColumn>
__device__ const Index& as_index(const Index& index) {
  return index;
}

template <class T>
using IndexOf = cute::remove_cvref_t<decltype(as_index(cute::declval<T>()))>;

template <char Operator, class Left, class Right>
struct IndexExpression {
  Left left;
  Right right;

  static constexpr bool kByColumn = Left::kByColumn || Right::kByColumn;
  __device__ int64_t operator()(const Position& at) const {
    const int64_t x = left(at), y = right(at);
    if (Operator == '/' || Operator == '%') return Operator == '/' ? fn::quotient(x, y) : fn::remainder(x, y);
    return Operator == '+' ? x + y : Operator == '-' ? x - y : x * y;
  }
};

// `/` is the language's `//`. They are in a namespace of their own, so that they hide none of CuTe's from our headers.
namespace index_operators {

#define CODEGEN_INDEX_OPERATOR(op)                                                                          \
  template <class X, class Y, bool = cute::conditional_t<cute::is_std_integral<X>::value, Y, X>::kByColumn> \
  __device__ IndexExpression<#op[0], IndexOf<X>, IndexOf<Y>> operator op(const X& x, const Y& y) {          \
    return {as_index(x), as_index(y)};                                                                      \
  }
CODEGEN_INDEX_OPERATOR(+)
CODEGEN_INDEX_OPERATOR(-)
CODEGEN_INDEX_OPERATOR(*)
CODEGEN_INDEX_OPERATOR(/)
CODEGEN_INDEX_OPERATOR(%)
#undef CODEGEN_INDEX_OPERATOR

}  // namespace index_operators

// What an index that is out of range reads: NaN, which all bits set are in every format, or an integer's 0.
template <class Element, class Bits = cute::uint_byte_t<sizeof(Element)>>
__device__ Bits missing_bits() {
  if constexpr (cute::is_std_integral<Element>::value)
    return {};
  else
    return Bits(~uint64_t(0));
}

template <class Element>
__device__ Element missing() {
  const auto bits = missing_bits<Element>();
  return reinterpret_cast<const Element&>(bits);
}

template <class Array, class... Indices>
struct Indexed;

// An operand or an output with Rank indices, after any batch axes. An operand's Stored is const.
template <class Stored, int Rank>
struct IndexedArray {
  using Element = cute::remove_const_t<Stored>;

  Stored* data;
  int64_t batch_stride;
  struct Axis {
    int extent;
    int64_t stride;
  } axes[Rank];

  template <class... Indices>
  __device__ Indexed<IndexedArray, IndexOf<Indices>...> operator()(const Indices&... indices) const {
    static_assert(sizeof...(Indices) == Rank);
    return {*this, {as_index(indices)...}};
  }
};

template <class... Indices>
struct IndexList {};

template <class First, class... Rest>
struct IndexList<First, Rest...> {
  First first;
  IndexList<Rest...> rest;

  __device__ IndexList(const First& first, const Rest&... rest) : first(first), rest{rest...} {}
};

// x[i, j]. It may itself be an index.
template <class Array, class... Indices>
struct Indexed {
  using Element = typename Array::Element;
  using Pointer = decltype(Array::data);
  static constexpr bool kByColumn = (Indices::kByColumn || ...);

  Array array;
  IndexList<Indices...> indices;

  __device__ int last_extent() const { return array.axes[sizeof...(Indices) - 1].extent; }

  // With the axes that do not vary along the row. Null if one is out of range.
  __device__ Pointer row_start(const Position& at) const {
    int64_t offset = at.batch * array.batch_stride;
    return add<false, false, 0>(indices, at, offset, 0) ? array.data + offset : nullptr;
  }

  // Adds the other axes, and returns whether they are in range. Contiguous promises that the last one has stride 1, and
  // `beyond` asks about the element that many further along it.
  template <bool Contiguous = false>
  __device__ bool add_column(const Position& at, int64_t& offset, int beyond = 0) const {
    return add<true, Contiguous, 0>(indices, at, offset, beyond);
  }

  __device__ Pointer locate(Pointer row, const Position& at) const {
    int64_t offset = 0;
    return add_column(at, offset) && row ? row + offset : nullptr;
  }

  __device__ Element read(Pointer row, const Position& at) const {
    const Pointer element = locate(row, at);
    return element ? *element : missing<Element>();
  }

  __device__ Element operator()(const Position& at) const { return read(row_start(at), at); }

 private:
  template <bool ByColumn, bool Contiguous, int Axis, class First, class... Rest>
  __device__ bool add(const IndexList<First, Rest...>& list, const Position& at, int64_t& offset, int beyond) const {
    constexpr bool kLast = sizeof...(Rest) == 0;
    bool inside = true;
    if constexpr (First::kByColumn == ByColumn) {
      const int64_t index = list.first(at);
      inside = uint64_t(index + kLast * beyond) < unsigned(array.axes[Axis].extent);
      offset += index * (Contiguous && kLast ? 1 : array.axes[Axis].stride);
    }
    if constexpr (!kLast) inside &= add<ByColumn, Contiguous, Axis + 1>(list.rest, at, offset, beyond);
    return inside;
  }
};

}  // namespace codegen
