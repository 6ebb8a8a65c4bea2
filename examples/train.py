"""Train MobileNetV2 on handwritten digits, with and without the one line, and print both times.

    pip install "eaves[torch]" torchvision scikit-learn
    python examples/train.py

It takes a few minutes on two CPU cores, and about one on a GPU, where it trains for longer. The times include all
compiling and capturing.
"""

import time

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, interpolate
from torchvision.models import mobilenet_v2

import eaves.nn

ON_GPU = torch.cuda.is_available()
DEVICE, EPOCHS = ("cuda", 100) if ON_GPU else ("cpu", 6)
SIDE, BATCH, HELD_OUT = 112, 64, 325


def load() -> tuple[torch.Tensor, torch.Tensor]:
    """scikit-learn's 1,797 digits of 8 by 8 pixels, enlarged to three channels of the size that the model wants."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = interpolate(pixels.view(-1, 1, 8, 8).float() / 8 - 1, SIDE, mode="bilinear").expand(-1, 3, -1, -1)
    return images.to(DEVICE).contiguous(memory_format=torch.channels_last), labels.to(DEVICE)


def train(images: torch.Tensor, labels: torch.Tensor, with_eaves: bool, epochs: int = EPOCHS) -> tuple[float, float]:
    """The seconds of training, and the accuracy on the digits that were held out."""
    torch.manual_seed(0)
    model = mobilenet_v2(num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    started = time.perf_counter()
    if with_eaves:
        model = eaves.nn.convert(model, graph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    for _ in range(epochs):
        for chosen in (HELD_OUT + torch.randperm(len(images) - HELD_OUT, device=DEVICE)).split(BATCH):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
                loss = cross_entropy(model(images[chosen]), labels[chosen])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    loss.item()  # This waits for the GPU.
    seconds = time.perf_counter() - started
    with torch.no_grad():
        predictions = model.eval()(images[:HELD_OUT]).argmax(1)
    return seconds, (predictions == labels[:HELD_OUT]).float().mean().item()


def main() -> None:
    images, labels = load()
    train(images, labels, with_eaves=False, epochs=1)  # Neither run should pay for PyTorch's own start.
    for title, with_eaves in (("PyTorch", False), ("with convert", True)):
        seconds, accuracy = train(images, labels, with_eaves)
        print(f"{title:>12}: {seconds:5.1f} s on {DEVICE}, and {accuracy:.1%} of the held-out digits are right")


if __name__ == "__main__":
    main()
