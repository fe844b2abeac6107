// `int64_t` as CuTe has it, for the headers that both kernels and helpers include. Helpers do without CuTe's headers.
#pragma once

#ifndef __CUDACC_RTC__
#include <cstdint>
#endif

namespace codegen {

#ifdef __CUDACC_RTC__
using int64_t = long long;
#else
using std::int64_t;
#endif

}  // namespace codegen
