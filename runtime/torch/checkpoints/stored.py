"""A checkpoint's folder: which of its tensors make up each quantized matrix, and how they become one of ours."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

from ...core.errors import ArgumentError, WeightFileError
from ...quantized.weight import QuantizedWeight
from ...scaled import Scaled

Parts = Mapping[str, Any]  # a matrix's tensors, by the ends of their names
# By `quant_method`: the end that shows a matrix to be quantized, and any that its tensors may have.
_INTEGERS = r"\.qweight", (".qweight", ".qzeros", ".scales", ".g_idx")
_FP8 = r"(\.weight)?_scale(_inv)?", ("", ".weight", ".weight_scale", ".weight_scale_inv", "_scale", "_scale_inv")
_ENDS = {"awq": _INTEGERS, "gptq": _INTEGERS, "mxfp4": ("_blocks", ("_blocks", "_scales"))}
_ENDS |= dict.fromkeys(("fp8", "fbgemm_fp8", "compressed-tensors"), _FP8)


class Checkpoint:
    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        """`config` is the model's `quantization_config`."""
        self.config, self.method = config, str(config.get("quant_method")).lower()
        if (fault := _fault(self.method, config)) or not (paths := sorted(folder.glob("*.safetensors"))):
            raise WeightFileError(f"{folder} {fault or 'has no .safetensors file'}.")
        self._files = {key: file for file in map(_opened, paths) for key in file.keys()}  # noqa: SIM118
        mark, self._ends = _ENDS[self.method]
        marked = (found[1] for key in self._files if (found := re.fullmatch(f"(.+?){mark}", key)))
        self.stems = [x for x in marked if self._ends != _FP8[1] or {x, f"{x}.weight"} & self._files.keys()]

    def matrices(self, stems: Sequence[Sequence[str]], stacks: bool, device: Any, dtype: Any) -> Any:
        """`[K, N]`, or if it `stacks`, one for each expert. The matrices of one expert are joined along N."""
        parts = [[self._parts(stem, device) for stem in row] for row in stems]

        def joined(end: str, axis: int) -> Any:
            rows = [torch.cat([x[end] for x in row], axis) for row in parts]
            return torch.stack(rows) if stacks else rows[0]

        try:
            if self.method == "mxfp4":
                return QuantizedWeight.from_mxfp4(joined("_blocks", -3), joined("_scales", -2))
            if self.method in ("awq", "gptq"):
                return self._integers(parts, joined, stacks, dtype)
            return self._floats(parts, stacks)
        except KeyError as error:
            raise WeightFileError(f"the checkpoint has no {stems[0][0]}{error.args[0]}.") from None
        except ArgumentError as error:
            raise WeightFileError(f"{stems[0][0]}: {error}") from None

    def _parts(self, stem: str, device: Any) -> Parts:
        return {x: self._files[stem + x].get_tensor(stem + x).to(device) for x in self._ends if stem + x in self._files}

    def _integers(self, parts: list[list[Parts]], joined: Callable[..., Any], stacks: bool, dtype: Any) -> Any:
        codes, zeros, scales = (joined(end, -1) for end in _INTEGERS[1][:3])
        if self.method == "awq":
            return QuantizedWeight.from_awq(codes, zeros, scales, dtype=dtype)
        groups = None
        if ".g_idx" in parts[0][0]:
            if not all(torch.equal(row[0][".g_idx"], x[".g_idx"]) for row in parts for x in row):
                raise ArgumentError("an expert's gate and up have different g_idx, so they cannot be one product.")
            groups = torch.stack([row[0][".g_idx"] for row in parts]) if stacks else parts[0][0][".g_idx"]
        bits = 32 * zeros.shape[-1] // scales.shape[-1]  # which may differ from layer to layer
        convention = self.config.get("checkpoint_format") or "gptq"
        return QuantizedWeight.from_gptq(
            codes, zeros, scales, groups, bits=bits, checkpoint_format=convention, dtype=dtype
        )

    def _floats(self, parts: list[list[Parts]], stacks: bool) -> Scaled:
        each = [[self._scaled(x) for x in row] for row in parts]
        rows, depth = each[0][0].block
        if len(each[0]) > 1 and (rows < 0 or each[0][0].shape[0] % rows):  # the second would start inside a block
            each, rows = [[_by_row(x) for x in row] for row in each], 1
        join = functools.partial(torch.cat, dim=-2)
        values, scales = ([join([getattr(x, key) for x in row]) for row in each] for key in ("values", "scales"))
        values, scales = (torch.stack(x) if stacks else x[0] for x in (values, scales))
        return Scaled(values, scales, (rows, depth)).mT

    def _scaled(self, parts: Parts) -> Scaled:
        values, scales = (next(x for end, x in parts.items() if ("scale" in end) == which) for which in (False, True))
        if values.dtype != torch.float8_e4m3fn:
            raise ArgumentError(f"it has scales, and is {values.dtype}, where fp8 was expected.")
        scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
        return Scaled(values, scales, self.config.get("weight_block_size"))


def _by_row(x: Scaled) -> Scaled:
    rows = x.block[0] if x.block[0] > 0 else x.shape[0]
    return Scaled(x.values, x.scales.float().repeat_interleave(rows, 0)[: x.shape[0]], (1, x.block[1]))


def _opened(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise WeightFileError(f"{path} cannot be read: {error}.") from None


def _fault(method: str, config: Mapping[str, Any]) -> str:
    if method not in _ENDS:
        return f"has quant_method {config.get('quant_method')!r}, and we read {', '.join(_ENDS)}"
    layout = f"{config.get('bits', 4)}-bit {config.get('version', 'gemm')}".lower()
    if method == "awq" and layout != "4-bit gemm":
        return f"is AWQ in the layout {layout!r}, and we read '4-bit gemm'"
    if method == "compressed-tensors" and (config.get("format") != "float-quantized" or config.get("transform_config")):
        return f"has the format {config.get('format')!r}, and we read 'float-quantized', with no transforms"
    return ""
