"""What the generator makes of an epilogue or a score: C++ for a kernel, and float64 for a reference."""
