import collections
import json

import pytest

CONFIG = """
kernels:
  - {name: wide, op: gemm, dtype: bf16, tile: 256x128x64, cluster: 1x1, schedule: stream_k}
  - {name: cut, op: gemm, dtype: bf16, tile: 64x256x64, warps: 4x2, splits: 3}
  - {name: full, op: gemm, dtype: bf16, tile: 128x192x64, pingpong: true}
"""


@pytest.fixture
def explain(command, here):
    (here / "tiles.yaml").write_text(CONFIG)
    return lambda *arguments: command("explain", *arguments)


def test_the_json_gives_budgets_and_every_iteration_once(explain):
    (kernel,) = json.loads(explain("wide", "--shape", "768x384x4096", "--sms", 16, "--json").out)["kernels"]
    assert (kernel["budget"]["stage_bytes"], kernel["budget"]["accumulators"]) == ((256 + 128) * 64 * 2, 128)
    assert kernel["layout"][1]["rows"] == [[64, 128], [192, 256]]
    work = kernel["schedule"]["work"]
    done = collections.Counter(
        (x["m"], x["n"], k) for worker in work for x in worker["pieces"] for k in range(x["k_begin"], x["k_end"])
    )
    assert done == {(m, n, k): 1 for m in range(3) for n in range(3) for k in range(64)}
    assert [worker["sms"] for worker in work] == [[sm] for sm in range(16)]


def test_the_terminal_shows_the_warps_and_each_sms_range(explain):
    out = explain("cut", "--shape", "128x256x1920").out
    assert "|  warps 0-3   |  warps 4-7   |" in out
    assert "split_k" in out
    assert all(f"(0, 0)[{first}:{first + 10}]" in out for first in (0, 10, 20))


def test_auto_is_data_parallel_where_the_reduction_has_no_registers(explain):
    assert "schedule data_parallel" in explain("full").out


def test_an_image_is_written(explain, here):
    assert explain("wide", "--shape", "2304x2048x8192", "--image", "it.png").status == 0
    assert (here / "it.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["wid"], "Did you mean 'wide'"),
        (["--shape", "1x2"], "expected positive sizes"),
        (["--image", "it.png"], "needs --shape"),
        (["--shape", "999999x999999x8"], "too many"),
    ],
)
def test_bad_input_is_refused(explain, arguments, message):
    status, _, error = explain(*arguments)
    assert (status, message in error) == (2, True)


def test_splits_belong_to_split_k(refusal):
    message = refusal("kernels:\n- {name: x, op: gemm, dtype: bf16, schedule: stream_k, splits: 2}")
    assert message.startswith("tiles.yaml:2: kernel 'x': splits: splits belongs to the schedule split_k")


@pytest.mark.parametrize(("tokens", "rows"), [(128 * 128, 128), (256 * 128, 256)])
def test_a_cluster_spends_no_block_on_a_group_that_has_one_tile(command, here, tokens, rows):
    keys = "op: grouped_gemm, dtype: bf16, tile: 128x256x64, cluster: 2x1"
    (here / "tiles.yaml").write_text(f"kernels: [{{name: it, {keys}}}]")
    printed = command("explain", "it", "--shape", f"tokens={tokens},experts=128,k=2048,n=1536", "--json").out
    assert json.loads(printed)["kernels"][0]["schedule"]["cluster_tile"] == [rows, 256, 64]
