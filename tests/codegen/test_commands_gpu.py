import json

import pytest

pytestmark = pytest.mark.gpu


def test_a_right_bundle_is_verified_and_timed(command, here):
    assert [command(name).status for name in ("init", "emit")] == [0, 0]
    status, out, _ = command("verify", "--kernel", "linear_gelu", "--shape", "100x200x300x2")
    assert (status, "All 1 checks passed" in out) == (0, True)

    workload = ["--shape", "512x1024x256", "--epilogue", "gelu(acc + bias[n])", "--bundle", "generated"]
    assert command("bench", *workload, "--json", "it.json", "--plot", "it.png").status == 0
    (result,) = json.loads((here / "it.json").read_text())["results"]
    assert result["kernel"].startswith("linear_gelu")
    assert result["tflops"] == pytest.approx(2 * 512 * 1024 * 256 / result["us"] / 1e6)
    assert (here / "it.png").read_bytes().startswith(b"\x89PNG")
    assert "sm_90a" in command("doctor").out


def test_a_wrong_kernel_fails_verification_and_is_not_timed(command, here):
    assert [command(name).status for name in ("init", "emit")] == [0, 0]
    source = here / "generated/linear_gelu.cu"
    source.write_text(source.read_text().replace("acc + x_bias", "acc - x_bias"))
    status, out, _ = command("verify", "--shape", "100x200x304")
    assert (status, "FAILED" in out, "in tile [0, 0]" in out) == (1, True, True)
    workload = ["--shape", "100x200x304", "--epilogue", "gelu(acc + bias[n])", "--bundle", "generated"]
    status, _, error = command("bench", *workload)
    assert (status, "It was not timed" in error) == (1, True)
