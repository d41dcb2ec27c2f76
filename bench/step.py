"""DIN's `paper` step beside a plain loop on open_clip: python -m bench.step IMAGES [SIZES]

Both train two RN50 towers, the text tower on DomainNet's 344 classes and two discriminators, in
mixed precision on CUDA. The peer decodes each epoch in DataLoader workers, and we decode once.
SIZES are the number of steps, the batch size and the number of classes. At the default sizes
the peer needs an 80 GB card.
"""

import copy
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from din_cocoa import data, din
from din_cocoa.cache import Cache
from din_cocoa.encoders.backbones import Backbone
from din_cocoa.encoders.feature_extraction import FeatureExtractor, count_workers
from din_cocoa.encoders.image_loader import BatchLoader
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.encoders.pixel_cache import PixelCache
from din_cocoa.encoders.weights import find_weights_file
from din_cocoa.inputs import image_directory
from din_cocoa.inputs.records import Record
from din_cocoa.runtime import Runtime
from din_cocoa.utils import devices

TASK_COUNT = 8
DOMAIN_COUNT = 3
WARMUP_STEPS = 4


def read_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class TimedRuntime(Runtime):
    start_time = end_time = 0.0

    def log(self, losses: din.Losses, image_count: int, lr: float) -> None:
        super().log(losses, image_count, lr)
        if self.step_index == WARMUP_STEPS:
            self.start_time = read_clock()
        if self.step_index == self.progress.total:
            self.end_time = read_clock()


def time_ours(
    files: list[Path], names: list[str], settings: din.Settings, device: torch.device
) -> dict[str, float]:
    backbone = Backbone("RN50", device)
    is_cuda = device.type == "cuda"
    micro_batch = devices.estimate_micro_batch(device) if is_cuda else settings.batch_size
    precision = devices.resolve_precision("auto", device)
    loader = BatchLoader(device, backbone.first, crop=True)
    runtime = TimedRuntime(device, micro_batch, precision, is_cuda, loader)
    tasks = data.split_tasks(len(names), TASK_COUNT, 0)
    text = torch.zeros(len(names), backbone.widths[0], device=device)
    model = din.DIN(backbone.clip.model, names, tasks, DOMAIN_COUNT, settings, text, runtime)
    model.seen[:] = True
    model.update_text_embeddings = lambda: None  # type: ignore[method-assign]  # not in the step
    with tempfile.TemporaryDirectory() as scratch:
        start_time = read_clock()
        extractor = FeatureExtractor(backbone, Cache(scratch))
        encoded = extractor.extract([Record(file, whole=False) for file in files], encode=False)
        pixels = ImageSet(encoded, extractor, PixelCache(Path(scratch), 100)).pixels
        decoding_seconds = (read_clock() - start_time) / len(pixels)
        indices = torch.arange(len(pixels))
        task = din.Task(pixels, indices % len(names), indices % DOMAIN_COUNT)
        warmup_seconds = []
        for task_count in (1, 2):  # the second local net must reuse the compiled code
            start_time = read_clock()
            model.train_networks([task] * task_count)
            warmup_seconds.append(runtime.start_time - start_time)
    image_count = (settings.min_steps - WARMUP_STEPS) * settings.batch_size
    step_seconds = (runtime.end_time - runtime.start_time) / image_count
    return {
        "Ours, images/s": 1 / (step_seconds + decoding_seconds / din.PAPER.epochs),
        "Without decoding, images/s": 1 / step_seconds,
        "First task's warm-up, s": warmup_seconds[0],
        "Second task's warm-up, s": warmup_seconds[1],
        "Peak GPU memory, GB": torch.cuda.max_memory_allocated() / 1e9 if is_cuda else 0,
    }


class PeerImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224, (0.8, 1)),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD),
            ]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.files[index]).convert("RGB")), index


def time_peer(
    files: list[Path], names: list[str], settings: din.Settings, device: torch.device
) -> float:
    """Images per second. It also gets cuDNN's autotuner, channels_last and a fused optimizer."""
    is_cuda = device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    clip = open_clip.create_model("RN50-quickgelu", str(find_weights_file("RN50"))).eval()
    local_net = copy.deepcopy(clip.visual)
    discriminators = [din.create_discriminator(1024, n) for n in (DOMAIN_COUNT, TASK_COUNT)]
    modules = nn.ModuleList([clip, local_net, *discriminators])
    modules.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(modules.parameters(), settings.lr, fused=True)
    scaler = torch.GradScaler(device.type, enabled=is_cuda)
    tokens = open_clip.tokenize([f"{'a photo of a ' * 4}{name}." for name in names]).to(device)
    images = PeerImages(list(islice(cycle(files), settings.min_steps * settings.batch_size)))
    loader = DataLoader(
        images, settings.batch_size, num_workers=count_workers(device), pin_memory=is_cuda
    )
    for step, batch in enumerate(loader, 1):
        x, indices = (tensor.to(device, non_blocking=True) for tensor in batch)
        x = x.contiguous(memory_format=torch.channels_last)
        with torch.autocast("cuda", enabled=is_cuda):
            shared, local, text = clip.encode_image(x), local_net(x), clip.encode_text(tokens)
            z = torch.cat([local, shared], 1)
            loss = din.compute_contrastive_loss(z, text, indices % len(names), 0.01)
            loss = (
                loss
                + settings.disentangle_weight * F.cosine_similarity(local, shared).square().mean()
            )
            for discriminator in discriminators:
                targets = indices % DOMAIN_COUNT
                loss = loss + din.compute_adversarial_loss(discriminator, shared, targets, 0.05)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step == WARMUP_STEPS:
            start_time = read_clock()
    return (len(loader) - WARMUP_STEPS) * settings.batch_size / (read_clock() - start_time)


def main(
    directory: str, step_count: str = "40", batch_size: str = "256", class_count: str = "344"
) -> None:
    device = devices.select_device(None)
    names = [f"animal {label}" for label in range(int(class_count))]
    settings = replace(din.PAPER, epochs=0, min_steps=int(step_count), batch_size=int(batch_size))
    files = image_directory.find_images([Path(directory)])[
        : settings.min_steps * settings.batch_size
    ]
    figures = time_ours(files, names, settings, device)
    torch.cuda.empty_cache()
    figures["open_clip, images/s"] = time_peer(files, names, settings, device)
    figures["Ratio"] = figures["Ours, images/s"] / figures["open_clip, images/s"]
    print(f"DIN's step on {devices.describe_device(device)}, with torch {torch.__version__}\n")
    print("| Measure | Value |\n| --- | --- |")
    print(*(f"| {name} | {value:.2f} |" for name, value in figures.items()), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
