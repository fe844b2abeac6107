"""What the operations on the GEMM skeleton share: the spec, the schedules, the cost model and the arguments."""
