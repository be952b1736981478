"""One small model of each architecture family in timm, torchvision and transformers, with a batch for it."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
import torchvision
import transformers
from torch import nn
from transformers import modeling_utils  # noqa: F401 (slow, and so imported before the survey forks)
from transformers.models.auto import modeling_auto


class Example(NamedTuple):
    model: nn.Module
    arguments: tuple[Any, ...]
    options: dict[str, Any]


# A model that is still larger than this after its configuration has been cut down is left out.
MOST_PARAMETERS = 150_000_000
# Words that mark a small model, the smallest first.
SMALL_WORDS = "test zepto atto femto pico nano xxs xxt tiny _ti _t_ mini micro xs x0_5 0_5 small _s_ b0 18 _s base"
# A family of transformers gets the head of the first of these tasks that it has.
TASKS = (
    "OBJECT_DETECTION CTC VIDEO_CLASSIFICATION IMAGE_CLASSIFICATION SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM"
    " SEMANTIC_SEGMENTATION DEPTH_ESTIMATION"
)
BATCH, TOKENS, VOCABULARY = 2, 16, 512
# What a configuration's sizes are cut down to, under each name that they go by.
SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers"
    " num_encoder_layers depth num_experts_per_tok moe_topk top_k_experts moe_k",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads"
    " num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace n_shared_experts n_groups",
    8: "mamba_n_heads",
    16: "head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank rotary_dim qk_rope_head_dim qk_nope_head_dim"
    " mamba_d_head mamba_d_state mamba_chunk_size",
    32: "qk_head_dim",
    64: "hidden_size d_model n_embd embed_dim embedding_size dim emb_dim word_embed_proj_dim moe_intermediate_size"
    " shared_expert_intermediate_size",
    128: "intermediate_size ffn_dim d_ff d_inner n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size"
    " mamba_d_ssm",
    VOCABULARY: "vocab_size decoder_vocab_size",
}
CUT_SIZES = {name: size for size, names in SIZES.items() for name in names.split()}
# Some configurations have no default for these, and their models need one.
REQUIRED = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts vocab_size"


def _smallest(names: list[str]) -> str:
    """Guesses from the names, because building every model to count its parameters would take minutes."""
    words = SMALL_WORDS.split()

    def rank(name: str) -> tuple[int, list[int]]:
        word = next((n for n, word in enumerate(words) if word in name + "_"), len(words))
        return word, [int(digits) for digits in re.findall(r"\d+", name)]

    return min(names, key=rank)


def _checked(build: Callable[[], nn.Module]) -> nn.Module:
    count = 0
    with contextlib.suppress(NotImplementedError, RuntimeError), torch.device("meta"):  # some read their weights
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count:,} parameters are too many")
    return build()


def _timm(name: str) -> Example:
    config = timm.get_pretrained_cfg(name, allow_unregistered=True)
    sizes = config.input_size if config and config.fixed_input_size else (3, 96, 96)
    source = inspect.getsource(timm.models.model_entrypoint(name))
    takes_depth = re.search(r"\bdepth=\d", source) and "dict(model_args, **kwargs)" in source
    options: dict[str, Any] = {"depth": 2} if takes_depth else {}
    model = _checked(lambda: timm.create_model(name, num_classes=10, **options))
    return Example(model, (torch.randn(BATCH, *sizes),), {})


def _torchvision(name: str, family: str) -> Example:
    options: dict[str, Any] = {"weights_backbone": None} if family.startswith(("detection", "segmentation")) else {}
    if family.startswith("detection") and not name.startswith("ssd"):
        options |= {"min_size": 64, "max_size": 64}
    if family == "vision_transformer":
        options["image_size"] = 64
    model = torchvision.models.get_model(name, **options)
    side = {"inception": 299, "maxvit": 224, "optical_flow.raft": 128}.get(family, 64)
    images = torch.rand(BATCH, 3, side, side)
    if family.startswith("detection"):
        target = {
            "boxes": torch.tensor([[4.0, 4, 40, 50]]),
            "labels": torch.tensor([1]),
            "masks": torch.ones(1, side, side, dtype=torch.uint8),
            "keypoints": torch.tensor([10.0, 10, 1]).repeat(1, 17, 1),
        }
        return Example(model, (list(images), [target] * BATCH), {})
    if family.startswith("video"):
        clip = {"video.mvit": (1, 3, 16, 224, 224), "video.s3d": (1, 3, 16, 224, 224)}.get(family, (2, 3, 4, 32, 32))
        return Example(model, (torch.rand(clip),), {})
    return Example(model, (images, images.flip(0), 2) if family.startswith("optical_flow") else (images,), {})


def _cut_down(config: transformers.PreTrainedConfig) -> None:
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _cut_down(value)
        elif type(value) is int and name in CUT_SIZES:
            setattr(config, name, min(value, CUT_SIZES[name]))
        elif value is None and name in REQUIRED.split():
            setattr(config, name, CUT_SIZES[name])
        elif type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= VOCABULARY:
            setattr(config, name, 1)
        elif isinstance(value, list) and name.endswith(("layer_types", "layers_block_type")) and value:
            # One layer of each of the first two kinds, so that a hybrid keeps both.
            setattr(config, name, (list(dict.fromkeys(value)) * 2)[:2])


def _transformers(model_type: str, class_name: str) -> Example:
    config = transformers.AutoConfig.for_model(model_type)
    kind = getattr(transformers, class_name)
    if not isinstance(config, kind.config_class):
        config = config.get_text_config()
    # Networks in stages derive their widths from each other, and are small enough as they are.
    if not any(hasattr(config, name) for name in ("depths", "hidden_sizes", "backbone_config")):
        _cut_down(config)
    config.use_cache = False
    model = _checked(lambda: kind(config))
    takes = inspect.signature(model.forward).parameters
    ids = torch.randint(3, 30, (BATCH, TOKENS))
    vision = getattr(config, "vision_config", None) or config
    side = 128 if "Detection" in class_name else 64  # a detector needs a pixel of its feature maps for each query
    if hasattr(vision, "patch_size") or hasattr(vision, "tubelet_size"):
        side = getattr(vision, "image_size", side)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    area = list(side) if isinstance(side, (list, tuple)) else [side, side]
    names: Any = model.main_input_name
    name: str = names if isinstance(names, str) else names[0]
    if name == "pixel_values":
        return Example(model, (), {name: torch.randn(BATCH, *frames, getattr(config, "num_channels", 3), *area)})
    if name == "input_values":
        return Example(model, (), {name: torch.randn(BATCH, 4000)})
    if name == "input_features" and "CTC" in class_name:
        bins = getattr(getattr(config, "encoder_config", config), "num_mel_bins", 80)
        return Example(model, (), {name: torch.randn(BATCH, 64, getattr(config, "feature_projection_input_dim", bins))})
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return Example(model, (), {key: value for key, value in inputs.items() if key in takes})


def _families() -> Iterator[tuple[str, Callable[[], Example]]]:
    for module in timm.list_modules():
        if names := timm.list_models(module=module):
            yield f"timm/{module}", partial(_timm, _smallest(names))

    by_module: dict[str, list[str]] = {}
    for name in torchvision.models.list_models(exclude="quantized_*"):
        module = torchvision.models.get_model_builder(name).__module__.removeprefix("torchvision.models.")
        by_module.setdefault(module, []).append(name)
    for module, names in by_module.items():
        mobile = [name for name in names if "mobilenet" in name]
        yield f"torchvision/{module}", partial(_torchvision, _smallest(mobile or names), module)

    classes: dict[str, str] = {}
    for task in reversed(TASKS.split()):
        for model_type, found in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            classes[model_type] = found if isinstance(found, str) else found[0]
    for model_type, class_name in sorted(classes.items()):
        yield f"transformers/{model_type}", partial(_transformers, model_type, class_name)


FAMILIES = dict(_families())
