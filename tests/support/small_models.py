"""Any model type of `transformers`, made small, and inputs for it."""

import inspect

import torch
import transformers

MOST_PARAMETERS = 60_000_000
TOKENS = 24

_SIZES = {
    64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size hidden_dim input_embedding_size"
    " out_hidden_size projection_dim",
    32: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size"
    " shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank index_head_dim",
    16: "head_dim d_kv v_head_dim qk_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window index_topk attention_chunk_size"
    " mamba_chunk_size mamba_d_state ssm_state_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads index_n_heads"
    " num_key_value_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"
    " num_experts_per_tok depth",
    1: "n_group topk_group",
}
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts", "n_routed_experts", "num_experts_per_tok", "n_group")
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def shrunk(config):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrunk(value)
        elif name in _SMALL and (type(value) is int or (value is None and name in _NEEDED)):
            vars(config)[name] = _SMALL[name]
        elif name == "image_size" and type(value) is int and value > 640:
            vars(config)[name] = 256
        elif name.endswith("layer_types") and value:  # one of each of the first two kinds
            vars(config)[name] = ([*dict.fromkeys(value)] * 2)[:2]
    if getattr(config, "qk_rope_head_dim", None) and "head_dim" in vars(config):
        config.head_dim = config.qk_rope_head_dim
    if "_vl" in config.model_type or "mrope_section" in (getattr(config, "rope_parameters", None) or ()):
        (getattr(config, "rope_parameters", None) or {})["mrope_section"] = [2, 3, 3]
    return config


def build(model_type, implementation):
    """The same weights each time. They are large enough that a wrong mask shows."""

    def make():
        config = shrunk(transformers.AutoConfig.for_model(model_type))
        return transformers.AutoModel.from_config(config, attn_implementation=implementation, dtype=torch.float32)

    with torch.device("meta"):
        if sum(x.numel() for x in make().parameters()) > MOST_PARAMETERS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    model = make().eval()
    for weight in model.parameters():
        if weight.dim() == 2 and len(weight) < 1000:
            torch.nn.init.normal_(weight, std=1.5 * weight.shape[1] ** -0.5)
    return model


def results(model):
    return [x for x in torch.utils._pytree.tree_leaves(_results(model)) if torch.is_tensor(x)]


def _results(model):
    """For a whole batch, a padded one, and a step of decoding. Padding is left out, since nothing reads it."""
    torch.manual_seed(1)
    takes, config = inspect.signature(model.forward).parameters, model.config
    tokens = torch.randint(5, 25, (2, TOKENS), device="cpu").to(torch.get_default_device())
    mask = torch.ones_like(tokens)
    others = {"decoder_input_ids": tokens} if "decoder_input_ids" in takes else {}
    if "input_values" in takes:
        return [model(input_values=torch.randn(2, 4000), **others)[0]]
    if model.main_input_name == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 32)
        shape = (config.num_mel_bins, frames) if hasattr(config, "max_source_positions") else (64, config.num_mel_bins)
        return [model(input_features=torch.randn(2, *shape), **others)[0]]
    if "pixel_values" in takes and ("input_ids" not in takes or "return_loss" in takes):  # an image, or CLIP's pair
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", None) or 224
        images = torch.randn(2, getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size))
        return [model(pixel_values=images, **({"input_ids": tokens} if "input_ids" in takes else {}))[0]]
    found = [model(input_ids=tokens, **others)[0]]
    mask[0, :5] = mask[1, -3:] = 0
    padded = model(input_ids=tokens, attention_mask=mask, **others)[0]
    found.append(padded[mask.bool()] if padded.shape[:2] == mask.shape else padded)
    if "past_key_values" in takes and not others:
        cache = getattr(model(input_ids=tokens[:, :-3], use_cache=True), "past_key_values", None)
        if cache is not None:
            found += [model(input_ids=x, past_key_values=cache, use_cache=True)[0] for x in tokens[:, -3:].split(2, 1)]
    return found
