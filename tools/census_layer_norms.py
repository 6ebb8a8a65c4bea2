"""Count how many layer and RMS norms of public models run on Eaves after `convert`, and compare the results.

    python tools/census_layer_norms.py             # every model
    python tools/census_layer_norms.py 'timm/*'    # some

The models are narrow and shallow, and every tensor takes the paths of a large one. The norms are counted by
hooks on the original model, and Eaves' kernels by `explain`. The exit status is 1 if under 95% run on Eaves, or if an
output or a gradient differs.
"""

import argparse
import copy
import re
import sys
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from census import GOAL
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import eaves.nn
from eaves.nn.fusion import transformers

Built = tuple[nn.Module, dict[str, Any]]
"""A model, and the arguments of a call."""

_NORM = re.compile(r"(layer|rms)_?norm", re.IGNORECASE)

_TIMM = """vit_tiny_patch16_224 deit3_small_patch16_224 beit_base_patch16_224 eva02_tiny_patch14_224
vit_dpwee_patch16_reg1_gap_256 swin_tiny_patch4_window7_224 convnext_atto convnext_atto_rms convnextv2_atto"""
_TEXT = """LlamaForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM MistralForCausalLM GemmaForCausalLM Gemma3ForCausalLM
Phi3ForCausalLM Olmo2ForCausalLM CohereForCausalLM GPTNeoXForCausalLM GPT2LMHeadModel OPTForCausalLM BertForMaskedLM
RobertaModel ModernBertModel T5Model WhisperModel ViTModel Dinov2Model CLIPVisionModel ConvNextModel"""
_DIFFUSERS = "DiTTransformer2DModel SD3Transformer2DModel FluxTransformer2DModel AutoencoderKLWan"


def _timm(name: str) -> Built:
    import timm

    if name.startswith("convnext"):
        options: dict[str, Any] = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}
    elif name.startswith("swin"):
        options = {"img_size": 64, "depths": (2, 1), "num_heads": (1, 2), "embed_dim": 8, "window_size": 4}
    else:
        options = {"img_size": 64, "patch_size": 16, "depth": 2, "embed_dim": 16, "num_heads": 2}
    return timm.create_model(name, num_classes=5, **options), {"x": torch.randn(2, 3, 64, 64)}


def _transformers(name: str) -> Built:
    import transformers

    model_class = getattr(transformers, name)
    options: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    options |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 50}
    options |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep", "decoder_start")}
    tokens = torch.randint(1, 50, (2, 6))
    arguments: dict[str, Any] = {"input_ids": tokens}
    if name == "T5Model":
        options |= {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 2}
        arguments |= {"decoder_input_ids": tokens}
    elif name == "WhisperModel":
        options |= {"decoder_layers": 2, "decoder_attention_heads": 2, "max_source_positions": 6, "num_mel_bins": 4}
        arguments = {"input_features": torch.randn(2, 4, 12), "decoder_input_ids": tokens}
    elif name in ("ViTModel", "Dinov2Model", "CLIPVisionModel", "ConvNextModel"):
        options |= {"image_size": 32, "patch_size": 4, "depths": [1] * 4, "hidden_sizes": [8] * 4}
        arguments = {"pixel_values": torch.randn(2, 3, 32, 32)}
    elif name.endswith(("LM", "LMHeadModel")):
        arguments |= {"labels": tokens}
    return model_class(model_class.config_class(**options)), arguments


def _diffusers(name: str) -> Built:
    import diffusers

    if name == "AutoencoderKLWan":
        sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [False]}
        return diffusers.AutoencoderKLWan(**sizes), {"sample": torch.randn(1, 3, 1, 8, 8)}
    options: dict[str, Any] = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}
    arguments = {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([1, 2])}
    if name == "DiTTransformer2DModel":
        return diffusers.DiTTransformer2DModel(**options, sample_size=8), arguments | {
            "class_labels": torch.tensor([3, 4])
        }
    options |= {"joint_attention_dim": 8, "pooled_projection_dim": 8}
    arguments |= {"encoder_hidden_states": torch.randn(2, 3, 8), "pooled_projections": torch.randn(2, 8)}
    if name == "SD3Transformer2DModel":
        options |= {"sample_size": 8, "caption_projection_dim": 16, "out_channels": 4, "qk_norm": "rms_norm"}
    else:
        options |= {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4)}
        arguments |= {"hidden_states": torch.randn(2, 5, 4), "img_ids": torch.rand(5, 3), "txt_ids": torch.rand(3, 3)}
    return getattr(diffusers, name)(**options), arguments


MODELS: dict[str, Callable[[], Built]] = {
    f"{library}/{name}": partial(build, name)
    for library, build, names in [
        ("timm", _timm, _TIMM),
        ("transformers", _transformers, _TEXT),
        ("diffusers", _diffusers, _DIFFUSERS),
    ]
    for name in names.split()
}


def build(name: str) -> Built:
    """Weights of 1 or 0, and layer scales that are next to 0, would let a mistake hide."""
    torch.manual_seed(0)
    model, arguments = MODELS[name]()
    for parameter in model.parameters():
        if parameter.numel() == len(parameter):
            parameter.detach().uniform_(0.5, 1.0)
    return model.train(), arguments


def step(model: nn.Module, arguments: dict[str, Any]) -> dict[str, list[Tensor]]:
    torch.manual_seed(1)
    outputs = [each for each in tree_leaves(model(**arguments)) if torch.is_tensor(each) and each.requires_grad]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = sum(output.float().sin().sum() for output in outputs)
    return {"outputs": outputs, "gradients": list(torch.autograd.grad(loss, parameters, materialize_grads=True))}


def assert_same(found: dict[str, list[Tensor]], expected: dict[str, list[Tensor]], tolerance: float = 1e-4) -> None:
    for part, tensors in expected.items():
        scale = max(float(tensor.detach().abs().max()) for tensor in tensors)
        torch.testing.assert_close(found[part], tensors, rtol=tolerance, atol=tolerance * scale)


class Count(NamedTuple):
    on_eaves: int
    total: int


def count(name: str) -> Count:
    """Run a training step of a model before and after `convert`. Raises `AssertionError` if the two differ."""
    original, arguments = build(name)
    converted, calls = eaves.nn.convert(copy.deepcopy(original)), list[None]()
    for module in original.modules():
        if _NORM.search(type(module).__name__) and not list(module.children()):
            module.register_forward_hook(lambda *_: calls.append(None))
    with mock.patch.dict(transformers.FEWEST_ELEMENTS, cpu=1), eaves.explain() as launches:
        assert_same(step(converted, arguments), step(original, arguments))
    forwards = [each for each in launches if "layer_norm" in each.code.__module__ and "forward" in each.kernel]
    return Count(len(forwards), len(calls))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of models, as library/model")
    patterns = parser.parse_args().patterns
    counts = {}
    for name in MODELS:
        if any(fnmatch(name, pattern) for pattern in patterns):
            counts[name] = found = count(name)
            print(f"{name:48}{found.on_eaves:5} of {found.total:4}", flush=True)
    if not counts:
        parser.error(f"no model matches {' '.join(patterns)}")
    on_eaves, total = map(sum, zip(*counts.values(), strict=True))
    print(f"{f'all {len(counts)}':48}{on_eaves:5} of {total:4}  {on_eaves / total:.1%}")
    return int(on_eaves < GOAL * total)


if __name__ == "__main__":
    sys.exit(main())
