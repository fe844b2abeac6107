// The kernel that cutlass::gemm::device::Gemm launches on sm_80, in bf16, for the TILE, WARP_TILE and STAGES given.
// That class is host code, so a second kernel does its part.
#include <codegen/prelude.cuh>
//
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>

namespace cl = cutlass;
using Element = cl::bfloat16_t;
using Row = cl::layout::RowMajor;
using Tile = cl::gemm::GemmShape<TILE>;
using Swizzle = cl::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>;
using Kernel =
    cl::gemm::kernel::DefaultGemm<Element, Row, 8, Element, cl::layout::ColumnMajor, 8, Element, Row, float,
                                  cl::arch::OpClassTensorOp, cl::arch::Sm80, Tile, cl::gemm::GemmShape<WARP_TILE>,
                                  cl::gemm::GemmShape<16, 8, 16>,
                                  cl::epilogue::thread::LinearCombination<Element, 8, float, float>, Swizzle, STAGES,
                                  false, cl::arch::OpMultiplyAdd>::GemmKernel;

struct Launch {
  int blocks_x, blocks_y, threads, shared_bytes;
  Kernel::Params params;
};

extern "C" __global__ void prepare(Launch* launch, Element* a, Element* b, Element* d, int side) {
  const cl::gemm::GemmCoord problem(side, side, side), tiles = Swizzle::get_tiled_shape(problem, Tile::toCoord(), 1);
  const dim3 grid = Swizzle::get_grid_shape(tiles);
  *launch = {int(grid.x), int(grid.y), Kernel::kThreadCount, sizeof(Kernel::SharedStorage),
             {problem, tiles, {a, side}, {b, side}, {d, side}, {d, side}}};
}

extern "C" __global__ void stock_gemm(Kernel::Params params) {
  extern __shared__ __align__(16) char memory[];
  Kernel{}(params, *reinterpret_cast<Kernel::SharedStorage*>(memory));
}
