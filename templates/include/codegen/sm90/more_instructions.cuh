// wgmma for every N that is a multiple of 8. CuTe's own switch for these also parses the sparse ones, which
// doubles the cost.
#pragma once

#include <codegen/prelude.cuh>
//
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <cute/atom/mma_traits_sm90_gmma_ext.hpp>
