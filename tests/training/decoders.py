"""A tiny causal LM of each KerasHub family, and what packing must not change about it."""

import keras
import keras_hub
import numpy as np

hub = keras_hub.models
VOCABULARY = 24
SIZES = {"vocabulary_size": VOCABULARY, "num_layers": 2, "hidden_dim": 16, "intermediate_dim": 8}
HEADS = {**SIZES, "num_heads": 2}
GROUPS = {**SIZES, "num_query_heads": 2, "num_key_value_heads": 1}
WINDOW = {"use_sliding_window_attention": True, "sliding_window_size": 3}
GEMMA = {**GROUPS, **WINDOW, "head_dim": 8, "final_logit_soft_cap": 5.0}
EXPERTS = {**GROUPS, "num_experts": 3, "top_k": 2}
VISION = {"image_size": 4, "patch_size": 2, "num_heads": 1, "hidden_dim": 4, "num_layers": 1}
VISION |= {"intermediate_dim": 4, "output_dim": 16, "pool_size": 2}
SIGHT = VISION | {"image_size": 8}
SIZE = {"vocabulary_size": 304, "image_size": 8}
FAMILIES = {
    "Bloom": HEADS,
    "Falcon": {**SIZES, "num_attention_heads": 2},
    "Gemma": GEMMA,
    "Gemma3": {**GEMMA, "image_size": 4},
    "Gemma3n": {
        "text_vocab_size": VOCABULARY,
        "vocab_size_per_layer_input": VOCABULARY,
        "text_hidden_size": 16,
        "num_hidden_layers": 2,
        "pad_token_id": 0,
        "head_dim": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": [8, 8],
        "hidden_activation": "gelu",
        "layer_types": ["sliding_attention"] * 2,
        "sliding_window": 3,
        "rope_theta": 100.0,
        "max_position_embeddings": 16,
        "hidden_size_per_layer_input": 2,
        "altup_num_inputs": 2,
        "laurel_rank": 1,
        "num_kv_shared_layers": 1,
        "final_logit_soft_cap": 5.0,
    },
    "Gemma4": {**GEMMA, "image_size": 4, "sliding_window_pattern": 2}
    | {"hidden_size_per_layer_input": 2, "global_rope_partial_rotary_factor": 0.5},
    "GPT2": {**HEADS, "max_sequence_length": 8},
    "GPTNeoX": {**HEADS, "rotary_percentage": 0.5},
    "GptOss": {**EXPERTS, "sliding_window": 3},
    "Llama": GROUPS,
    "Llama3": {**GROUPS, "rope_frequency_adjustment_factor": 8, "rope_low_freq_factor": 1}
    | {"rope_high_freq_factor": 4, "rope_pretraining_sequence_length": 8},
    "Mistral": {**GROUPS, "sliding_window": 3},
    "Mixtral": {**EXPERTS, "sliding_window": 3},
    "OPT": {**HEADS, "max_sequence_length": 8},
    "Phi3": GROUPS,
    "Phi3 LongRoPE": {**GROUPS, "pretraining_sequence_length": 4, "rope_scaling_type": "su"}
    | {"rope_scaling_short_factor": [1.0, 1.1, 1.2, 1.3], "rope_scaling_long_factor": [4.0] * 4},
    "Qwen": {**GROUPS, **WINDOW},
    "Qwen3": {**GROUPS, "head_dim": 8, "sliding_window_size": 3},
    "Qwen3Moe": {**EXPERTS, "head_dim": 8, "moe_intermediate_dim": 4, "sliding_window_size": 3},
    "QwenMoe": {**EXPERTS, "moe_intermediate_dim": 4, "shared_expert_intermediate_dim": 4},
    "SmolLM3": {
        **SIZES,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "rope_layer_enabled_list": [True, False],
        "mlp_bias": False,
        "layer_types": ["attention"] * 2,
        "layer_norm_epsilon": 1e-5,
        "rope_theta": 100.0,
        "max_position_embeddings": 16,
        "partial_rotary_factor": 1.0,
    },
}
DOCUMENTS = [[3, 4, 5, 6], [7, 8, 9, 10, 11, 12, 13], [14, 15, 16, 17]]


def decoder(family, task_options=None, **options):
    """Its weights are large enough for a wrong mask or position to show."""
    name = family.split()[0]
    backbone = getattr(hub, f"{name}Backbone")(**FAMILIES[family] | options)
    rng = np.random.default_rng(0)
    for weight in backbone.trainable_weights:
        weight.assign(rng.normal(np.all(weight.numpy() == 1), 0.3, weight.shape))
    task = getattr(hub, f"{name}CausalLM")
    return task(backbone=backbone, preprocessor=None, **task_options or {})


def packed(documents, padding=2):
    def row(values):
        return np.array([[*(v for each in values for v in each), *[0] * padding]], "int32")

    return {
        "token_ids": row(documents),
        "position_ids": row(range(len(document)) for document in documents),
        "document_ids": row([i + 1] * len(document) for i, document in enumerate(documents)),
    }


def alone(model, documents, **media):
    def logits(document):
        ids = np.array([document], "int32")
        x = {"token_ids": ids, "padding_mask": np.ones_like(ids), **media}
        x |= {"position_ids": np.arange(ids.size)[None], "vision_mask": np.zeros_like(ids)}
        x |= {"audio_mask": np.zeros_like(ids)}
        return keras.ops.convert_to_numpy(model({key: x[key] for key in model.input}))

    return np.hstack([logits(document) for document in documents])


def seeing(family):
    """A task with a vision encoder, for the tokenizers and processors of `tests.pictured`."""
    if family == "gemma3":
        return decoder(
            "Gemma3",
            vision_encoder=hub.Gemma3VisionEncoder(**SIGHT),
            sliding_window_size=24,
            **SIZE,
        )
    if family == "gemma4":
        encoder = hub.Gemma4VisionEncoder(**SIGHT, head_dim=4, position_embedding_size=16)
        return decoder(
            "Gemma4",
            vision_encoder=encoder,
            use_vision_bidirectional_attention=True,
            sliding_window_size=5,
            **SIZE,
        )
    keras.utils.set_random_seed(0)
    vit = {"vit_patch_size": 4, "vit_num_heads": 1, "vit_hidden_dim": 4, "vit_num_layers": 1}
    backbone = hub.PaliGemmaBackbone(**GROUPS | SIZE, **vit, head_dim=8, vit_intermediate_dim=4)
    return hub.PaliGemmaCausalLM(None, backbone)
