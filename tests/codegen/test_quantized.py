"""The rules of quantized kernels."""

import pytest

from .configs import kernel

INT4 = "{a: bf16, b: int4}"


@pytest.mark.parametrize(
    ("dtype", "line", "facts"),
    [
        (INT4, "group_size: 48", ["group_size: ", "32, 64, 128, 256"]),
        ("bf16", "group_size: 64", ["group_size: ", "only a quantized b"]),
        (INT4, "layout: {b: row}", ["layout: ", "b is packed"]),
        (INT4, "tile: 128x128x64", ["tile: ", "must be 128", "[128, 128, 128]"]),
        (INT4, "tile: 16x512x128", ["tile: ", "at most 256"]),
        (INT4, "warps: 8x1", ["warps: ", "through registers"]),
        ("int4", "", ["dtype: ", "Beside fp16 or bf16"]),
        ("{a: bf16, out: int4}", "", ["dtype: ", "only b can be int4"]),
    ],
)
def test_an_impossible_kernel_is_refused(refusal, dtype, line, facts):
    message = refusal(kernel(line, dtype=dtype))
    assert [fact for fact in facts if fact not in message] == []
