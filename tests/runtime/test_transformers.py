"""The attention hook against each model's eager form. The reference stands in for the kernel."""

import pytest

import codegen
import runtime

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from ..support import small_models, stand_in  # noqa: E402

# These are in the quick run, and must do exactly this.
EXPECTED = {"llama": "ours", "gemma2": "ours", "bert": "ours", "splinter": "ours", "bart": "ours", "vit": "ours"}
EXPECTED |= {"bloom": "computes its attention itself", "deepseek_v32": "ours", "gpt_oss": "ours", "t5": "ours"}
EXPECTED |= {"doge": "ours", "paligemma": "ours", "umt5": "ours"}  # whose own SDPA forms differ from their eager ones
REFERENCES = {"moshi": "sdpa"}  # its eager form sees the future, unless it is given a mask
RANKING = ("d_fine", "deimv2")  # which order their rows by scores that nearly tie
OTHERS = [x for x in transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES if x not in EXPECTED]


@pytest.fixture(scope="module")
def kernels():
    return stand_in.library()


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A few default configs would fetch a backbone's."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", [*EXPECTED, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)])
@torch.no_grad()
def test_a_model_gives_its_eager_result_or_is_refused(kernels, model_type):
    try:
        expected = small_models.results(small_models.build(model_type, REFERENCES.get(model_type, "eager")))
    except Exception as error:
        if model_type in EXPECTED:
            raise
        pytest.skip(f"it cannot be built and run small: {error!r:.100}")
    if not all(x.isfinite().all() for x in expected):
        pytest.skip("its eager form gives NaN")
    kernels.calls.clear()
    try:
        got = small_models.results(small_models.build(model_type, runtime.torch.register_attention(kernels)))
    except (runtime.ArgumentError, KeyError) as error:
        # A model that keeps a class for each implementation has none under our name.
        outcome = str(error) if isinstance(error, runtime.Error) or "cutlass_codegen" in error.args else ""
    else:
        if model_type in RANKING:
            got, expected = ([x.sort(dim=1).values for x in results] for results in (got, expected))
        largest = max(float(x.abs().max()) for x in expected)
        torch.testing.assert_close(got, expected, rtol=0, atol=3e-4 * largest)
        outcome = "ours" if kernels.calls else "no attention that can be replaced"
    assert outcome
    assert EXPECTED.get(model_type, "") in outcome


@torch.no_grad()
def test_a_model_may_be_given_all_that_a_tokenizer_returns(kernels):
    model, tokens = small_models.build("llama", runtime.torch.register_attention(kernels)), torch.arange(9)[None]
    assert torch.equal(model(tokens, token_type_ids=0 * tokens)[0], model(tokens)[0])


def test_the_arrays_may_come_by_name_and_an_unknown_keyword_is_refused(kernels):
    attend = transformers.AttentionInterface()[runtime.torch.register_attention(kernels)]
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    out, _ = attend(torch.nn.Identity(), query=q, key=k, value=v, attention_mask=None, is_causal=True, bias=None)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(out, expected.transpose(1, 2))
    with pytest.raises(ValueError, match="passes bias to its attention"):
        attend(torch.nn.Identity(), q, k, v, None, bias=q)


@torch.no_grad()
def test_a_model_with_our_attention_is_one_graph(kernels):
    model, tokens = small_models.build("llama", runtime.torch.register_attention(kernels)), torch.arange(9)[None]
    model.bfloat16().config.use_cache = False
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(tokens)[0], model(tokens)[0], rtol=0.02, atol=0.02)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "gpt2", "t5", "deepseek_v32"])
def test_a_whole_model_runs_on_our_layers_experts_and_attention(device, model_type):
    kernels = stand_in.library() if device == "cpu" else codegen.jit()
    model = small_models.build(model_type, runtime.torch.register_attention(kernels)).to(device, torch.float16)
    model.set_experts_implementation(runtime.torch.register_experts(kernels))
    swapped = runtime.torch.swap(model, kernels)
    assert len(swapped) == sum(type(x).__name__ in ("Linear", "Conv1D") for x in model.modules()) > 0
    with torch.no_grad():
        expected = small_models.results(small_models.build(model_type, "eager"))[:2]
    with torch.device(device), torch.set_grad_enabled(device == "cpu"):  # the stand-in has moe only in its parts
        got = small_models.results(model)[:2]
    for ours, theirs in zip(got, expected, strict=True):  # a near tie may send a token to another expert or key
        assert (ours.cpu() - theirs).abs().median() < 0.01 * theirs.abs().median()
    assert device == "cuda" or ("moe_gemm" in kernels.calls) == (model_type not in ("gpt2", "t5"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("swaps_first", [True, False])
def test_a_quantized_model_takes_lora_in_either_order(device, swaps_first, monkeypatch):
    def quantize(_, w, **options):  # the stand-in has no kernel for it
        scales = w.abs().amax(0, keepdim=True) / 127
        zeros = torch.full(scales.shape, 128)
        return runtime.QuantizedWeight.from_codes((w / scales).round().int() + 128, scales, zeros=zeros, bits=8)

    def gradients(swap):
        model = small_models.build("llama", "eager").to(device, torch.float16)
        lora = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        if swaps_first:
            swap(model)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, lora)
        if not swaps_first:
            swap(model)
        model(torch.arange(18, device=device).view(2, 9))[0][..., :8].float().sum().backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])

    peft = pytest.importorskip("peft")
    kernels = stand_in.library() if device == "cpu" else codegen.jit()
    if device == "cpu":
        monkeypatch.setattr(runtime.torch.Wrapped, "quantize", quantize)
    got, expected = gradients(lambda x: runtime.torch.swap(x, kernels, bits=8)), gradients(id)
    assert 0 < (got - expected).norm() < 0.1 * expected.norm()
