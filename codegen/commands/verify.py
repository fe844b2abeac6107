"""`codegen verify`."""

from pathlib import Path

from cutlass_codegen import runtime
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.core.bundle import Bundle
from cutlass_codegen.runtime.core.errors import suggestion

from ..checks.verify import verify as verify_kernel
from ..errors import CheckError, UsageError
from ..ops import OPERATIONS
from .common import BundleArgument, KernelsOption, ShapesOption, compile_with_progress, print_table
from .selection import runnable, shapes_by_kernel


def verify(
    path: BundleArgument = Path("generated"),
    names: KernelsOption = None,
    shapes: ShapesOption = None,
) -> None:
    """Run each kernel on the GPU against a float64 reference."""
    bundle, library = Bundle(path), runtime.load(path)
    for name in names or ():
        if name not in library:
            raise UsageError(f"--kernel: {path} has no kernel named {name!r}. {suggestion(name, library)}")
    kernels = [x for x in bundle.kernels if x.op in OPERATIONS and (not names or {x.name, x.family} & set(names))]
    chosen = shapes_by_kernel(kernels, shapes or ())
    kernels = runnable(list(chosen or kernels), device := driver.device(0))
    for _ in compile_with_progress([bundle.program(x) for x in kernels if not bundle.built(x)]):
        pass  # into the cache, where the library finds them

    try:
        with driver.on_device(device.index):
            checks = [y for x in kernels for y in verify_kernel(library, x, chosen.get(x, ()), device)]
    except MemoryError:
        raise UsageError("the float64 reference does not fit in memory. Use a smaller shape.") from None
    rows = [(x.kernel, x.shape, "ok" if x.passed else "FAILED", f"{x.ratio:.2f}", x.worst) for x in checks]
    print_table(("kernel", "shape", "result", "of tolerance", "worst element"), rows, device.name)
    if failed := sum(not check.passed for check in checks):
        raise CheckError(f"{failed} of {len(checks)} checks failed.")
    print(f"All {len(checks)} checks passed.")
