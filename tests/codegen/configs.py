"""The text of small configs."""


def kernel(*lines, name="k", dtype="bf16"):
    """One GEMM, whose further keys start on line 5."""
    return "\n    ".join([f"kernels:\n  - name: {name}", "op: gemm", f"dtype: {dtype}", *lines]) + "\n"


def listed(count):
    return "kernels:\n" + "".join(f"  - name: k{i}\n    op: gemm\n    dtype: bf16\n" for i in range(count))
