"""What the operations on the GEMM skeleton share: config keys, the kernel's design, the JIT's pools and `explain`."""
