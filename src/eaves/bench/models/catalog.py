"""The models that `eaves bench --model` knows. All have random weights, and learn one random batch."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple


class Task(NamedTuple):
    """A model, and its loss on one fixed batch."""

    model: Any
    batch: tuple[Any, ...]
    """Tensors whose first axis counts the samples."""
    loss: Callable[..., Any]
    """It takes the model, or a variant of it, and then the tensors of a batch."""
    uses_adam: bool = False
    """Whether it is trained with fused AdamW, and not with SGD."""


@dataclass(frozen=True)
class Model:
    package: str
    """What must be installed."""
    usual_batch: int
    """One that keeps a large GPU busy."""
    build: Callable[[int, str], Task]
    """It takes the batch size and the device."""


def _images(batch: int, sample: tuple[int, ...], model: Any, device: str) -> Any:
    """A batch of images or volumes. This also moves `model` to the device, and both become channels-last."""
    import torch

    layout = torch.channels_last if len(sample) == 3 else torch.channels_last_3d
    model.to(device, memory_format=layout)
    return torch.randn(batch, *sample, device=device).contiguous(memory_format=layout)


def _classification(model: Any, batch: int, device: str, sample: tuple[int, ...], classes: int) -> Task:
    import torch

    images = _images(batch, sample, model, device)
    labels = torch.randint(classes, (batch,), device=device)
    return Task(model, (images, labels), lambda model, x, labels: torch.nn.functional.cross_entropy(model(x), labels))


_imagenet = partial(_classification, sample=(3, 224, 224), classes=1000)


def _torchvision(name: str, batch: int, device: str, **options: object) -> Task:
    return _imagenet(import_module("torchvision").models.get_model(name, **options), batch, device)


def _cifar_resnet18(batch: int, device: str) -> Task:
    model = import_module("torchvision").models.resnet18(num_classes=10)
    return _classification(model, batch, device, (3, 32, 32), classes=10)


def _timm(name: str, batch: int, device: str) -> Task:
    import torch

    timm = import_module("timm")
    with torch.device(device):
        model = timm.create_model(name)
    return _imagenet(model, batch, device)


def _decoder(batch: int, device: str) -> Task:
    from eaves.bench.models import networks

    return _classification(networks.decoder(), batch, device, (8, 256, 256), classes=256)


def _encoder_3d(batch: int, device: str) -> Task:
    from eaves.bench.models import networks

    return _classification(networks.encoder_3d(), batch, device, (8, 128, 128, 128), classes=256)


def _autoencoder(batch: int, device: str) -> Task:
    """Stable Diffusion's autoencoder, which learns to reproduce its input."""
    import torch

    model = import_module("diffusers").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    images = _images(batch, (3, 256, 256), model, device)
    return Task(model, (images,), lambda model, images: torch.nn.functional.mse_loss(model(images).sample, images))


def _ddpm_unet(batch: int, device: str) -> Task:
    """The U-Net that DDPM trains on CIFAR-10, without its dropout."""
    import torch

    model = import_module("diffusers").UNet2DModel(
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
    )
    images = _images(batch, (3, 32, 32), model, device)
    tensors = images, torch.randint(1000, (batch,), device=device), torch.randn_like(images)
    return Task(model, tensors, lambda model, x, t, noise: torch.nn.functional.mse_loss(model(x, t).sample, noise))


def _yolo11s(batch: int, device: str) -> Task:
    """The detector without its own loss, which waits for the GPU. It learns to predict zeros."""

    def loss(model: Any, images: Any) -> Any:
        result = model(images)
        predictions = result if model.training else result[1]
        return predictions["boxes"].float().square().mean() + predictions["scores"].float().square().mean()

    os.environ.setdefault("YOLO_OFFLINE", "true")  # Ultralytics would otherwise look for a network as it is imported.
    model = import_module("ultralytics.nn.tasks").DetectionModel("yolo11s.yaml", verbose=False)
    return Task(model, (_images(batch, (3, 640, 640), model, device),), loss)


def _next_token_loss(model: Any, tokens: Any) -> Any:
    return model(input_ids=tokens, labels=tokens).loss


def _gpt2(batch: int, device: str) -> Task:
    """The smallest GPT-2 on 1,024 tokens. It computes its own loss, which `convert` can therefore reach."""
    import torch

    transformers = import_module("transformers")
    config = transformers.GPT2Config()
    model = transformers.GPT2LMHeadModel(config).to(device)
    tokens = torch.randint(config.vocab_size, (batch, config.n_positions), device=device)
    return Task(model, (tokens,), _next_token_loss)


def _conformer(batch: int, device: str) -> Task:
    """The encoder of Wav2Vec2-Conformer, at the size of a speech recognizer, on 750 frames."""
    import torch

    modeling = import_module("transformers.models.wav2vec2_conformer.modeling_wav2vec2_conformer")
    sizes = {"hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8, "intermediate_size": 2048}
    options = {"hidden_act": "swish", "position_embeddings_type": "rotary", "layerdrop": 0.0}
    config = modeling.Wav2Vec2ConformerConfig(**sizes, **options, attn_implementation="sdpa")
    model = modeling.Wav2Vec2ConformerEncoder(config).to(device)
    del model.pos_conv_embed  # The encoder builds it, and never calls it.

    def loss(model: Any, frames: Any, target: Any) -> Any:
        return torch.nn.functional.mse_loss(model(frames).last_hidden_state.float(), target)

    return Task(model, tuple(torch.randn(2, batch, 750, 512, device=device)), loss)


def _lfm2(batch: int, device: str) -> Task:
    """A small LFM2 on 1,024 tokens. Six of its eight layers have a short convolution in the place of attention."""
    import torch

    transformers = import_module("transformers")
    sizes = {"vocab_size": 16384, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    layers = ["conv", "conv", "conv", "full_attention"] * 2
    config = transformers.Lfm2Config(**sizes, num_hidden_layers=len(layers), layer_types=layers)
    model = transformers.Lfm2ForCausalLM(config).to(device)
    tokens = torch.randint(config.vocab_size, (batch, 1024), device=device)
    return Task(model, (tokens,), _next_token_loss)


def _language_model(name: str, batch: int, device: str, **settings: Any) -> Task:
    """A decoder with bfloat16 weights and a tied head, on 2,048 tokens."""
    import torch

    transformers = import_module("transformers")
    config = transformers.AutoConfig.for_model(name, **settings, tie_word_embeddings=True, use_cache=False)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (batch, 2048), device=device)
    return Task(model, (tokens,), _next_token_loss, uses_adam=True)


_llama_1b = partial(
    _language_model,
    "llama",
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
)
_qwen3_600m = partial(
    _language_model,
    "qwen3",
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
)


def _bert(batch: int, device: str) -> Task:
    """BERT-base on 512 tokens, of which it predicts about 15%."""
    import torch

    transformers = import_module("transformers")
    with torch.device(device):
        model = transformers.BertForMaskedLM(transformers.BertConfig())
        tokens = torch.randint(model.config.vocab_size, (batch, 512))
        labels = tokens.where(torch.rand(tokens.shape) < 0.15, -100)
    return Task(
        model, (tokens, labels), lambda model, x, labels: model(input_ids=x, labels=labels).loss, uses_adam=True
    )


def _dit(batch: int, device: str) -> Task:
    """DiT-B/2 on the latents of images of 256 by 256 pixels."""
    import torch

    with torch.device(device):
        model = import_module("diffusers").DiTTransformer2DModel(
            num_attention_heads=12, attention_head_dim=64, num_layers=12
        )
    latents = _images(batch, (4, 32, 32), model, device)
    steps, classes = torch.randint(1000, (2, batch), device=device)

    def loss(model: Any, x: Any, steps: Any, classes: Any, noise: Any) -> Any:
        return torch.nn.functional.mse_loss(model(x, steps, classes).sample, noise)

    return Task(model, (latents, steps, classes, torch.randn_like(latents)), loss)


def _deeplab(batch: int, device: str) -> Task:
    import torch

    model = import_module("torchvision").models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    tensors = _images(batch, (3, 512, 512), model, device), torch.randint(21, (batch, 512, 512), device=device)
    return Task(model, tensors, lambda model, x, labels: torch.nn.functional.cross_entropy(model(x)["out"], labels))


def _segformer(batch: int, device: str) -> Task:
    """SegFormer-B2 for the 150 classes of ADE20K."""
    import torch

    transformers = import_module("transformers")
    sizes = {"depths": [3, 4, 6, 3], "hidden_sizes": [64, 128, 320, 512], "decoder_hidden_size": 768}
    model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**sizes, num_labels=150))
    tensors = _images(batch, (3, 512, 512), model, device), torch.randint(150, (batch, 512, 512), device=device)
    return Task(model, tensors, lambda model, x, labels: model(pixel_values=x, labels=labels).loss)


def _fcos(batch: int, device: str) -> Task:
    """The detector without its own loss, which waits for the GPU. It learns to predict zeros."""
    from eaves.bench.models import networks

    def loss(model: Any, images: Any) -> Any:
        return sum(prediction.float().abs().mean() for prediction in model(images).values())

    detector = import_module("torchvision").models.detection.fcos_resnet50_fpn(weights_backbone=None)
    model = networks.Predictions(detector.backbone, detector.head)
    return Task(model, (_images(batch, (3, 800, 800), model, device),), loss)


def _mednext(batch: int, device: str) -> Task:
    """MONAI's smallest MedNeXt, which segments volumes of 64 voxels a side into four classes."""
    import torch

    model = import_module("monai.networks.nets").MedNeXtS(out_channels=4)
    tensors = _images(batch, (1, 64, 64, 64), model, device), torch.randint(4, (batch, 64, 64, 64), device=device)
    return Task(model, tensors, lambda model, x, labels: torch.nn.functional.cross_entropy(model(x), labels))


def _whisper(batch: int, device: str) -> Task:
    """Whisper-small on 30 seconds of speech, and 128 tokens of text."""
    import torch

    transformers = import_module("transformers")
    sizes = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    with torch.device(device):
        model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(d_model=768, **both))
        tensors = torch.randn(batch, 80, 3000), torch.randint(model.config.vocab_size, (batch, 128))
    return Task(model, tensors, lambda model, x, labels: model(x, labels=labels, use_cache=False).loss, uses_adam=True)


def _r2plus1d(batch: int, device: str) -> Task:
    model = import_module("torchvision").models.video.r2plus1d_18()
    return _classification(model, batch, device, (3, 16, 112, 112), classes=400)


def _stable_diffusion_unet(batch: int, device: str) -> Task:
    """The U-Net of Stable Diffusion 1.5, on the latents of images of 512 by 512 pixels."""
    import torch

    with torch.device(device):
        model = import_module("diffusers").UNet2DConditionModel(cross_attention_dim=768)
        steps, text = torch.randint(1000, (batch,)), torch.randn(batch, 77, 768)
    latents = _images(batch, (4, 64, 64), model, device)

    def loss(model: Any, x: Any, steps: Any, text: Any, noise: Any) -> Any:
        return torch.nn.functional.mse_loss(model(x, steps, text).sample, noise)

    return Task(model, (latents, steps, text, torch.randn_like(latents)), loss)


MODELS = {
    "resnet18": Model("torchvision", 128, _cifar_resnet18),
    # Without the zeros, ResNet-50's first steps are chaotic: PyTorch's own two layouts part ways within three.
    "resnet50": Model("torchvision", 256, partial(_torchvision, "resnet50", zero_init_residual=True)),
    "mobilenet_v2": Model("torchvision", 256, partial(_torchvision, "mobilenet_v2")),
    "mobilenet_v3_large": Model("torchvision", 256, partial(_torchvision, "mobilenet_v3_large")),
    "densenet121": Model("torchvision", 128, partial(_torchvision, "densenet121")),
    "efficientnet_b0": Model("torchvision", 256, partial(_torchvision, "efficientnet_b0")),
    "timm_efficientnet_b0": Model("timm", 256, partial(_timm, "efficientnet_b0")),
    "timm_efficientnetv2_rw_t": Model("timm", 128, partial(_timm, "efficientnetv2_rw_t")),
    "timm_resnetv2_50": Model("timm", 192, partial(_timm, "resnetv2_50")),
    "yolo11s": Model("ultralytics", 32, _yolo11s),
    "ddpm_unet": Model("diffusers", 128, _ddpm_unet),
    "decoder": Model("torch", 8, _decoder),
    "encoder_3d": Model("torch", 2, _encoder_3d),
    "autoencoder": Model("diffusers", 4, _autoencoder),
    "gpt2": Model("transformers", 16, _gpt2),
    "conformer": Model("transformers", 32, _conformer),
    "lfm2": Model("transformers", 16, _lfm2),
    "timm_vit_b16": Model("timm", 128, partial(_timm, "vit_base_patch16_224")),
    "timm_swin_t": Model("timm", 128, partial(_timm, "swin_tiny_patch4_window7_224")),
    "timm_convnext_t": Model("timm", 128, partial(_timm, "convnext_tiny")),
    "dit_b2": Model("diffusers", 128, _dit),
    "deeplabv3": Model("torchvision", 16, _deeplab),
    "segformer_b2": Model("transformers", 16, _segformer),
    "mednext_s": Model("monai", 4, _mednext),
    "fcos": Model("torchvision", 8, _fcos),
    "r2plus1d_18": Model("torchvision", 32, _r2plus1d),
    "sd_unet": Model("diffusers", 8, _stable_diffusion_unet),
    "whisper_small": Model("transformers", 16, _whisper),
    "bert_base": Model("transformers", 32, _bert),
    "llama_1b": Model("transformers", 4, _llama_1b),
    "qwen3_600m": Model("transformers", 4, _qwen3_600m),
}
