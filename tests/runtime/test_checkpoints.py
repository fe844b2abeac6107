"""Whole quantized checkpoints, written here as their publishers write them, against models of the same numbers."""

import copy
import json

import pytest

import codegen
import runtime

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from runtime.torch import load_checkpoint  # noqa: E402

from ..support import checkpoints, float4  # noqa: E402

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 96, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}  # so that rounding cannot change the routing
MODELS = {"qwen2": {}, "mixtral": EXPERTS, "gpt_oss": EXPERTS, "qwen3_moe": EXPERTS | {"moe_intermediate_size": 192}}
METHODS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
    "gptq": {"quant_method": "gptq", "bits": 8, "group_size": 64, "desc_act": True},
    "blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "rows": {"quant_method": "compressed-tensors", "format": "float-quantized"},
    "tensor": {"quant_method": "fp8"},
    "mxfp4": {"quant_method": "mxfp4"},
}
CASES = [("qwen2", "awq"), ("mixtral", "gptq"), ("qwen3_moe", "blocks"), ("qwen2", "rows"), ("mixtral", "tensor")]
CASES.append(("gpt_oss", "mxfp4"))


def quantized(method, weight):
    """The ends of its tensors' names, with those tensors, and the weight that they stand for."""
    *_, columns, depth = weight.shape
    if method == "mxfp4":  # whose experts are [E, K, N]
        blocks = float4.random_bytes(len(weight), depth, columns // 32, 16)
        scales = float4.random_bytes(*blocks.shape[:-1], low=118, high=122)
        return {"_blocks": blocks, "_scales": scales}, float4.mxfp4(blocks, scales)
    if method in ("awq", "gptq"):
        codes, zeros, scales, groups, _ = checkpoints.layer(
            depth, columns, METHODS[method]["bits"], 64, method == "gptq"
        )
        codes, scales = codes[:, torch.randperm(columns)], scales / (2 if method == "awq" else 32)
        packed = map(checkpoints.awq, (codes, zeros)) if method == "awq" else checkpoints.gptq(codes, zeros, 8, "gptq")
        parts = dict(zip((".qweight", ".qzeros"), packed, strict=True)) | {".scales": scales}
        return parts | {".g_idx": groups} if method == "gptq" else parts, ((codes - zeros[groups]) * scales[groups]).T
    down, across = {"blocks": (128, 128), "rows": (1, depth), "tensor": (columns, depth)}[method]
    values, scales = (
        (torch.randn(weight.shape) * 64).to(torch.float8_e4m3fn),
        torch.rand(-(-columns // down), -(-depth // across)),
    )
    spread = (scales := (scales + 1) / 2048).repeat_interleave(down, 0).repeat_interleave(across, 1)[:columns, :depth]
    name = ".weight_scale_inv" if method == "blocks" else ".weight_scale"
    return {".weight": values, name: scales.squeeze() if method == "tensor" else scales}, values.float() * spread


def write(folder, model_type, method):
    """Returns the model whose weights are those that the folder's stand for."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape) * name.endswith("bias")
    model.save_pretrained(folder)
    plain, stored = load_file(file := folder / "model.safetensors"), {}
    for key, weight in plain.items():
        if weight.ndim == (3 if method == "mxfp4" else 2) and ("_proj" in key or "experts" in key):
            parts, exact = quantized(method, weight)
            plain[key] = torch.as_tensor(exact).float().contiguous()
            stored |= {key.removesuffix(".weight") + end: torch.as_tensor(x).contiguous() for end, x in parts.items()}
        else:
            stored[key] = weight
    save_file(plain, file)
    expected = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(folder))
    file.unlink()
    save_file(stored, file)
    edit(folder, quantization_config=METHODS[method])
    return expected


def edit(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


@pytest.mark.parametrize(("model_type", "method"), CASES)
def test_each_matrix_is_the_one_that_was_stored_and_survives_a_state_dict(tmp_path, model_type, method):
    expected = write(tmp_path, model_type, method)
    model = load_checkpoint(tmp_path, codegen.jit(), device="cpu")
    state, model = copy.deepcopy(model.state_dict()), copy.deepcopy(model).to(torch.bfloat16)
    model.load_state_dict(state)
    assert type(model) is type(expected)
    count = 0
    for name, weight in expected.named_parameters():
        if (own := dict(model.named_parameters()).get(name)) is None:
            own, count = model.get_submodule(name.removesuffix(".weight")).quantized.dequantize(), count + 1
            own = own if method == "mxfp4" else own.mT
        torch.testing.assert_close(own.float(), weight, rtol=2**-7, atol=1e-6)
    assert count == {"qwen2": 7, "gpt_oss": 2}.get(model_type, 6)


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "method"), CASES)
def test_a_model_gives_the_logits_of_its_weights(tmp_path, model_type, method):
    expected, model = write(tmp_path, model_type, method), load_checkpoint(tmp_path, codegen.jit())
    tokens = torch.randint(96, (2, 19))
    exact = expected(tokens).logits
    limit = 0.12 if method in ("blocks", "rows", "tensor") else 0.02  # which round the activations to fp8 too
    assert (model(tokens.cuda()).logits.cpu() - exact).norm() < limit * exact.norm()
    assert model.generate(tokens.cuda(), min_new_tokens=2, max_new_tokens=2).shape == (2, 21)


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"quantization_config": None}, "has no quantization_config"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "we read awq, gptq"),
        ({"quantization_config": METHODS["awq"] | {"version": "gemv"}}, "we read '4-bit gemm'"),
        ({"quantization_config": METHODS["gptq"]}, "GPTQ with bits=4 has"),
        ({"intermediate_size": 128}, r"is \[384, 256\] in .*, and \[128, 256\] by its config"),
        ({"num_hidden_layers": 2, "layer_types": None}, "lacks 12 of the model's tensors"),
    ],
)
def test_a_folder_that_we_cannot_read_is_refused_with_the_cause(tmp_path, keys, text):
    write(tmp_path, "qwen2", "awq")
    edit(tmp_path, **keys)
    with pytest.raises(runtime.WeightFileError, match=text):
        load_checkpoint(tmp_path, codegen.jit(), device="cpu")
