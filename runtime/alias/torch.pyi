from cutlass_codegen.runtime.torch import *  # noqa: F403
