"""Convert a pretrained ResNet-50, and classify a photograph before and after.

    pip install "eaves[torch]" transformers scikit-learn pillow
    python examples/resnet50.py

The first run downloads microsoft/resnet-50 (about 100 MB) from the Hugging Face Hub.
"""

import copy
import statistics
import time

import torch
from sklearn.datasets import load_sample_image
from torch.nn.functional import interpolate
from transformers import ResNetForImageClassification

import eaves.nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])


def load_photograph() -> torch.Tensor:
    """The middle square of one of scikit-learn's photographs, as a normalized batch of one."""
    pixels = (torch.tensor(load_sample_image("china.jpg")) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    height, width, _ = pixels.shape
    square = pixels.narrow(1, (width - height) // 2, height)[None].permute(0, 3, 1, 2)
    return interpolate(square, 224, mode="bicubic", antialias=True).to(DEVICE, memory_format=torch.channels_last)


@torch.inference_mode()
def classify(title: str, model: ResNetForImageClassification, image: torch.Tensor) -> list[int]:
    """Print the five likeliest classes and the median time, and return those classes."""
    seconds = []
    for _ in range(11):  # The median passes over the first call, which compiles kernels.
        started = time.perf_counter()
        logits = model(image).logits[0].cpu()
        seconds.append(time.perf_counter() - started)
    probabilities, classes = logits.softmax(0).topk(5)
    print(f"{title}: {statistics.median(seconds) * 1e3:.1f} ms on {DEVICE}")
    for probability, index in zip(probabilities.tolist(), classes.tolist(), strict=True):
        print(f"  {probability:7.2%}  {model.config.id2label[index]}")
    return classes.tolist()


def main() -> None:
    original = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    original.to(DEVICE, memory_format=torch.channels_last).eval()
    converted = eaves.nn.convert(copy.deepcopy(original))

    image = load_photograph()
    if classify("original", original, image) != classify("converted", converted, image):
        raise SystemExit("The top five differ.")
    print("The top five are the same.")


if __name__ == "__main__":
    main()
