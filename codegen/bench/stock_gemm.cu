// CUTLASS's own GemmUniversal for our default tile. Only the time that NVRTC takes over it is used.
#include <codegen/prelude.cuh>
//
#include <cutlass/device_kernel.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace cl = cutlass;
using Element = cl::bfloat16_t;
using Row = cl::layout::RowMajor;
using TileShape = cute::Shape<cute::_128, cute::_256, cute::_64>;
using ClusterShape = cute::Shape<cute::_2, cute::_1, cute::_1>;

using Epilogue = cl::epilogue::collective::CollectiveBuilder<
    cl::arch::Sm90, cl::arch::OpClassTensorOp, TileShape, ClusterShape, cl::epilogue::collective::EpilogueTileAuto,
    float, float, Element, Row, 8, Element, Row, 8, cl::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
using Mainloop = cl::gemm::collective::CollectiveBuilder<
    cl::arch::Sm90, cl::arch::OpClassTensorOp, Element, Row, 8, Element, cl::layout::ColumnMajor, 8, float, TileShape,
    ClusterShape, cl::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    cl::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Kernel = cl::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

extern "C" __global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)
    stock_gemm(const __grid_constant__ Kernel::Params params) {
  extern __shared__ char memory[];
  Kernel{}(params, memory);
}
