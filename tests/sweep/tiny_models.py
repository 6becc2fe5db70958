"""A tiny random model of any Transformers architecture, made by shrinking its default config."""

import copy
import itertools
import re

import tokenizers
import torch
import transformers

SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
SPECIAL |= {"mask_token": "<mask>"}
VOCABULARY = 264
_MOST_PARAMETERS = 40_000_000
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|d_inner|n_inner|dff|dim_ff": 48,
    r".*hidden_size.*|d_model|n_embd|dim|emb_dim|embed_dim|hidden_dim|word_embed_proj_dim": 32,
    r"(.*_)?embedding_(size|dim)|projection_dim|condition_dim|lru_width|d_embed|d_latents": 32,
    r"(mamba|linear|index)_\w*heads|n_mamba_heads": 2,
    r"(linear|index)_\w*head_dim": 16,
    r"mamba_d_head|mamba_head_?dim|attention_head_dim": 32,
    r"mamba_d_ssm|encoder_hash_byte_group_vocab": 64,
    r"(.*_)?(attention_heads|key_value_heads|kv_heads)|n_heads?|num_heads": 2,
    r"(swa_|global_)?head_dim|d_kv|d_head|dim_head|kv_channels|v_head_dim|qk_head_dim": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*lora_rank": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"(mamba_)?n_groups?|num_(expert_)?groups?|topk_group": 1,
    r"n_shared_experts|first_k_dense_replace": 1,
    r"sliding_window(_size)?|attention_chunk_size|attention_window(_size)?|local_attention": 16,
    r"window_size|index_topk|(mamba_)?chunk_size": 16,
    r"block_size": 4,
    r"intra_bottleneck_size|codebook_dim|adapter_(in|out)_dim": 32,
    r"local_attn_chunk_length": 16,
    r"entity_vocab_size|(mamba_)?d_state|state_size|ssm_state_size": 16,
}
_POSITIONS = r"max_(\w+_)?position_embeddings|(n|max_target)_positions|max_seq_len|context_length"
_LAYERS = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth"
_NEEDED = r"head_dim|num_key_value_heads|vocab_size|n_(routed|shared)_experts|num_experts_per_tok"
"""Some configs have no default for these."""
_QUIRKS = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 263}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "esm": {"mask_token_id": 4},
    "esmc": {"vocab_size": VOCABULARY},
    "falcon_h1": {"mamba_d_head": 32},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "visual_embed": False},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_embds": False},
    "t5": {"decoder_start_token_id": 1},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64},
    "zamba2": {"attention_hidden_size": 64, "hybrid_layer_ids": [2]},
}
"""What no rule finds, by the type of model."""


def byte_tokenizer(**options):
    """One token for each byte, between `<s>` and `</s>`, with RoBERTa's numbers for those."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = [*SPECIAL.values(), *alphabet, "yes", "no", "maybe"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(names)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    if options.pop("is_framed", True):
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 2)]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL | options)


def tiny_model(kind, positions=96, **settings):
    """`kind` is the model's class. The settings replace those of the shrunken config."""
    defaults, errors = kind.config_class().to_dict(), []
    settings = _QUIRKS.get(kind.config_class.model_type, {}) | settings
    for has_all_layers, sections in itertools.product((False, True), (None, [2, 3, 3], [2, 1, 1])):
        values = _shrunken(copy.deepcopy(defaults), positions, has_all_layers, sections)
        try:
            return _tried(random_model(kind, kind.config_class(**values | settings)))
        except Exception as error:
            errors.append(error)
            if not (sections or re.search("split_sizes|mrope|layer|index", str(error))):
                break
    raise errors[0]


def _tried(model):
    ids, trial = torch.tensor([[0, *range(70, 84), 2]]), copy.deepcopy(model)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with torch.no_grad():
        if hasattr(trial, "get_text_features"):
            trial.get_text_features(**inputs)
        elif not trial.config.is_encoder_decoder:
            trial(**inputs)
    return model


def random_model(kind, config):
    with torch.device("meta"):
        count = sum(each.numel() for each in kind(config).state_dict().values())
    if count > _MOST_PARAMETERS:
        raise MemoryError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():  # With the usual small weights, a wrong position hardly shows.
        for weights in model.parameters():
            if weights.ndim > 1 and weights.is_floating_point() and weights.numel():
                weights += torch.randn_like(weights) * weights[0].numel() ** -0.5 / 2
    return model


def _shrunken(values, positions, has_all_layers, sections):
    small = {}
    for name, value in values.items():
        if isinstance(value, dict) and name != "id2label":
            small[name] = _shrunken(value, positions, has_all_layers, sections)
        else:
            small[name] = _shrunken_value(str(name), value, positions)
    if "qk_rope_head_dim" in small and values.get("head_dim") == values["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if sections and "rope_theta" in small and "rope_type" in small:
        small["mrope_section"] = sections
    for name in () if has_all_layers else filter(re.compile(_LAYERS).fullmatch, map(str, values)):
        if type(values[name]) is int and values[name] > 2:
            _keep_each_kind_of_layer(small, name)
    return small


def _keep_each_kind_of_layer(values, name):
    count = values[name]
    lists = {k: v for k, v in values.items() if isinstance(v, list) and len(v) == count}
    kinds = [str([each[layer] for each in lists.values()]) for layer in range(count)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:4]
    values |= {name: len(kept)} | {k: [v[i] for i in kept] for k, v in lists.items()}
    if own := values.get("per_layer_config"):
        values["per_layer_config"] = {kept.index(int(k)): own[k] for k in own if int(k) in kept}


def _shrunken_value(name, value, positions):
    if special := re.fullmatch(r"(bos|pad|eos)_(token_id|index)", name):
        return list(SPECIAL).index(f"{special[1]}_token")
    if value is None and re.fullmatch(_NEEDED, name):
        value = VOCABULARY
    if isinstance(value, list) and name == "intermediate_size":
        return [_shrunken_value(name, each, positions) for each in value]
    if type(value) is not int:
        return value
    if re.search(r"_token_(id|index)$", name):
        return min(value, VOCABULARY - 1)
    if re.fullmatch(_POSITIONS, name) and value > 0:
        return positions
    sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))
    return min(value, next(sizes, value))


def tiny_image_model(kind):
    """Their stages depend on one another, so most keep their widths and lose only their depth."""
    values = kind.config_class().to_dict() | {"id2label": dict(enumerate("abc")), "label2id": None}
    values |= {"num_labels": 3} | _QUIRKS.get(kind.config_class.model_type, {})
    small = _shrunken(values, 96, False, None) | {"image_size": 64}
    shallow = values | {k: [1] * len(values[k]) for k in ("depths",) if values.get(k)}
    for each in (small | {"depths": shallow.get("depths")}, small, shallow, values):
        each = {k: v for k, v in each.items() if k in values and not k.startswith("out_")}
        try:
            model = random_model(kind, kind.config_class(**each))
            side = getattr(model.config, "vision_config", model.config).to_dict().get("image_size")
            side = side[0] if isinstance(side, list | tuple) else side or 64
            with torch.no_grad():
                model(pixel_values=torch.zeros(1, 3, side, side))
            return model, side
        except Exception as error:
            last = error
    raise last
