"""Time the main jobs beside their peers, on the same files and with the same cores."""

import copy
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader

from din_cocoa import clip_model
from din_cocoa.cache import Cache
from din_cocoa.classifier.training import learn
from din_cocoa.config import RuntimeConfig, validate_choice
from din_cocoa.encoders import backbones, cpu_kernels, weights
from din_cocoa.encoders.feature_extraction import FeatureExtractor, batched, count_workers
from din_cocoa.inputs import image_decoding, image_directory
from din_cocoa.inputs.records import Record
from din_cocoa.sources import demo, domainnet
from din_cocoa.utils import devices
from din_cocoa.utils.errors import InputError

OPEN_CLIP_NAMES = {name: f"{name.replace('/', '-')}-quickgelu" for name in clip_model.MODELS}
DEFAULT_BACKBONES = ("ViT-B/32", "dinov2-small", "RN50")
ENCODED_FILE_COUNT = {"cpu": 96, "cuda": 8192}
PEER_BATCH_SIZE = {"cpu": 8, "cuda": 64}
PREDICTED_FILE_COUNT = 2000
CAMERA_FILE_COUNT = 100
PEER_SCRIPT = """
import sys, torch, open_clip
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
weights, device, precision, *paths = sys.argv[1:]
model, _, preprocess = open_clip.create_model_and_transforms(
    "ViT-B-32-quickgelu", weights, precision=precision, device=device)
with torch.inference_mode(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
    tokens = open_clip.tokenize(["a photo of a fox.", "a photo of an owl."])
    text = model.eval().encode_text(tokens.to(device), True)
    for start in range(0, len(paths), 32):
        pixels = pool.map(lambda path: preprocess(Image.open(path)), paths[start : start + 32])
        features = model.encode_image(torch.stack(list(pixels)).to(text), True)
        print((features @ text.T).argmax(1).tolist())
"""
Network = Callable[[Tensor], Tensor]


class Context(NamedTuple):
    files: list[Path]
    device: torch.device
    temporary_directory: Path
    backbone_names: Sequence[str]


class Row(NamedTuple):
    work: str
    peer: str
    seconds: float
    peer_seconds: float


def time_alternately(*functions: Callable[[], Any], round_count: int = 2) -> list[float]:
    """Each function's best time. They alternate, so that a load spike does not affect only one."""

    def time_call(function: Callable[[], Any]) -> float:
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    rounds = [[time_call(function) for function in functions] for _ in range(round_count)]
    return [min(times) for times in zip(*rounds, strict=True)]


def get_peer_precisions(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return ["fp16"]
    return ["fp32", "bf16"] if cpu_kernels.supports_bfloat16() else ["fp32"]


def load_open_clip(name: str, device: torch.device) -> Any:
    file = str(weights.find_weights_file(name))
    return open_clip.create_model(OPEN_CLIP_NAMES[name], file, device=device).eval()


class PeerDINOv2(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import Dinov2Model

        super().__init__()
        repository, revision = weights.DINOV2_MODELS[name]
        self.model = Dinov2Model.from_pretrained(repository, revision=revision)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixels).pooler_output


def create_onnx_peers(network: nn.Module, directory: Path) -> dict[str, Network]:
    """Single-threaded, since they are called from one thread for each core."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    files = {"fp32": directory / "fp32.onnx", "int8": directory / "int8.onnx"}
    torch.backends.mha.set_fastpath_enabled(False)
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(2, 3, 224, 224),)
        axes = {"x": {0: "batch"}}
        torch.onnx.export(
            network, example, files["fp32"], input_names=["x"], dynamic_axes=axes, dynamo=False
        )
    torch.backends.mha.set_fastpath_enabled(True)
    quantize_dynamic(*files.values(), op_types_to_quantize=["MatMul"], per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1

    def run_session(session: Any, pixels: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"x": pixels.numpy()})[0])

    return {
        f"ONNX Runtime, {precision}": partial(
            run_session, onnxruntime.InferenceSession(file, options)
        )
        for precision, file in files.items()
    }


def create_peers(name: str, context: Context) -> dict[str, Network]:
    """By label. The first is the reference for cosines."""
    device = context.device
    is_clip = name in OPEN_CLIP_NAMES
    network = load_open_clip(name, device).visual if is_clip else PeerDINOv2(name)
    network = network.eval().requires_grad_(False)

    def run_network(network: nn.Module, dtype: torch.dtype, pixels: Tensor) -> Tensor:
        pixels = pixels.to(device, non_blocking=True)
        return network(pixels.to(dtype, memory_format=torch.channels_last))

    peers: dict[str, Network] = {}
    for precision in get_peer_precisions(device):
        dtype = backbones.DTYPES[precision]
        converted: Any = copy.deepcopy(network)
        converted.to(device, dtype, memory_format=torch.channels_last)
        label = f"{'open_clip' if is_clip else 'transformers'}, {precision}"
        peers[label] = partial(run_network, converted, dtype)
    if device.type == "cpu" and find_spec("onnxruntime") and find_spec("onnx"):
        peers |= create_onnx_peers(network, context.temporary_directory)
    return peers


def load_batch(preprocess: Callable, files: list[Path]) -> Tensor:
    return torch.stack([preprocess(Image.open(file)) for file in files])


def has_shared_memory_for(worker_count: int) -> bool:
    """Whether a DataLoader's prefetched batches fit /dev/shm, which is small in containers."""
    batch_bytes = PEER_BATCH_SIZE["cuda"] * 3 * 224 * 224 * 4
    required = (2 * worker_count + 2) * batch_bytes
    return not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free >= required


def load_batch_as_array(preprocess: Callable, files: list[Path]) -> Any:
    return load_batch(preprocess, files).numpy()


def encode_with_data_loader(
    network: Network, preprocess: Callable, files: Any, worker_count: int
) -> Tensor:
    """The usual way to feed a GPU. Without enough shared memory, batches travel by pipe."""
    collate = load_batch if has_shared_memory_for(worker_count) else load_batch_as_array
    loader = DataLoader(
        files,
        PEER_BATCH_SIZE["cuda"],
        num_workers=worker_count,
        collate_fn=partial(collate, preprocess),
        pin_memory=torch.cuda.is_available(),
    )
    return torch.cat([network(torch.as_tensor(pixels)) for pixels in loader])


def encode_with_threads(
    network: Network, preprocess: Callable, files: list[Path], worker_count: int
) -> Tensor:
    """On a CPU, peers get our way of using the cores, which is their fastest too."""
    with cpu_kernels.create_worker_pool(worker_count) as pool:
        batches = batched(files, PEER_BATCH_SIZE["cpu"])
        return torch.cat(list(pool.map(lambda x: network(load_batch(preprocess, x)), batches)))


def create_extractors(name: str, context: Context) -> dict[str, FeatureExtractor]:
    """With no cache, by the precision that really runs."""
    extractors = {}
    auto = devices.resolve_precision("auto", context.device)
    for precision in [auto] if context.device.type == "cuda" else ["fp32", "int8"]:
        backbone = backbones.Backbone(name, context.device, precision=precision)
        backbone.first.network.eval()
        cache = Cache(context.temporary_directory, gigabytes=0)
        extractors[backbone.first.precision] = FeatureExtractor(backbone, cache)
    return extractors


def time_encoder(name: str, context: Context) -> Iterator[Row]:
    """From files to features. All sides encode the central square."""
    device = context.device
    files = context.files[: ENCODED_FILE_COUNT[device.type]]
    extractors = create_extractors(name, context)
    encoder = next(iter(extractors.values())).backbone.first
    preprocess = open_clip.image_transform(224, False, tuple(encoder.mean), tuple(encoder.std))
    peers = create_peers(name, context)
    worker_count = count_workers(device)
    encode = encode_with_data_loader if device.type == "cuda" else encode_with_threads
    features = {}

    def run_extractor(precision: str) -> None:
        rows = extractors[precision].extract([Record(file, whole=False) for file in files]).rows
        features[precision] = rows[0]

    def run_peer(label: str) -> None:
        features[label] = encode(peers[label], preprocess, files, worker_count).cpu()

    def format_cosines(values: Tensor) -> str:
        cosines = F.cosine_similarity(values.float(), features[next(iter(peers))].float())
        return f"{cosines.mean():.4f}, least {cosines.min():.4f}"

    functions = {precision: partial(run_extractor, precision) for precision in extractors}
    functions |= {label: partial(run_peer, label) for label in peers}
    seconds = dict(zip(functions, time_alternately(*functions.values()), strict=True))
    loader = f", DataLoader with {worker_count} workers" if device.type == "cuda" else ""
    loader += " and no /dev/shm" if loader and not has_shared_memory_for(worker_count) else ""
    for precision in extractors:
        cosines = format_cosines(encoder.split_views(features[precision])[0])
        work = f"{len(files)} files to {name} features in {precision}; cosine {cosines}"
        for label in peers:
            peer = f"{label}{loader}; {format_cosines(features[label])}"
            yield Row(work, peer, seconds[precision], seconds[label])
            work = ""


def time_images(context: Context) -> Iterator[Row]:
    for name in context.backbone_names:
        yield from time_encoder(name, context)


def time_processes(
    work: str, files: list[Path], context: Context, round_count: int = 1
) -> Iterator[Row]:
    """From a new process to labels, with an empty cache."""
    _, device, directory, _ = context
    model = directory / "model.safetensors"
    if not model.exists():
        for name, color in {"fox": "orange", "owl": "gray"}.items():
            (directory / "photos" / name).mkdir(parents=True)
            Image.new("RGB", (224, 224), color).save(directory / "photos" / name / "0.png")
        learn(model, directory / "photos", "ViT-B/32", device=str(device), cache=Cache(directory))

    def run_python(*arguments: object) -> None:
        command = [sys.executable, *map(str, arguments), *map(str, files)]
        subprocess.run(command, check=True, capture_output=True)

    def run_predict() -> None:
        cache = tempfile.mkdtemp(dir=directory)
        run_python("-m", "din_cocoa", "predict", "--device", device, "--cache", cache, model)

    precisions = get_peer_precisions(device)
    arguments = ("-c", PEER_SCRIPT, weights.find_weights_file("ViT-B/32"), device)
    peers = [partial(run_python, *arguments, precision) for precision in precisions]
    seconds, *peer_times = time_alternately(run_predict, *peers, round_count=round_count)
    for precision, peer_seconds in zip(precisions, peer_times, strict=True):
        yield Row(work, f"open_clip, {precision}", seconds, peer_seconds)
        work = ""


def time_predict(context: Context) -> Iterator[Row]:
    files = context.files[:PREDICTED_FILE_COUNT]
    return time_processes(f"`predict` on {len(files)} files", files, context)


def time_start(context: Context) -> Iterator[Row]:
    return time_processes("`predict` on one file", context.files[:1], context, round_count=2)


def time_camera(context: Context) -> Iterator[Row]:
    """Each file is a mosaic of real images, so that it costs as much to decode as a camera's."""
    mosaic = Image.new("RGB", (4000, 3000))
    for index, file in enumerate(islice(cycle(context.files), 16 * 12)):
        tile = image_decoding.open_image(file).resize((250, 250))
        mosaic.paste(tile, (index % 16 * 250, index // 16 * 250))
    mosaic.save(content := io.BytesIO(), "JPEG", quality=92)
    files = [context.temporary_directory / f"{index}.jpg" for index in range(CAMERA_FILE_COUNT)]
    for index, file in enumerate(files):
        file.write_bytes(content.getvalue() + bytes(index))  # distinct digests defeat the cache
    return time_processes(f"`predict` on {len(files)} 12-megapixel JPEGs", files, context)


@torch.no_grad()
def time_text(context: Context) -> Iterator[Row]:
    device = context.device
    texts = [f"a photo of a {name}." for name in domainnet.UNSEEN_CLASSES]
    model = backbones.Backbone("RN50", device).clip.optimized_text_model
    peer = load_open_clip("RN50", device)
    seconds = time_alternately(
        lambda: model.encode_text(clip_model.tokenize(texts).to(device)),
        lambda: peer.encode_text(open_clip.tokenize(texts).to(device)),
    )
    yield Row(f"{len(texts)} class prompts", "open_clip, fp32", *seconds)


JOBS: dict[str, Callable[[Context], Iterator[Row]]] = {
    "images": time_images,
    "predict": time_predict,
    "camera": time_camera,
    "start": time_start,
    "text": time_text,
}


def compare_with_peers(
    directory: Path | None,
    job_names: Sequence[str] | None,
    runtime: RuntimeConfig,
    backbone_names: Sequence[str] | None = None,
) -> None:
    """Print a Markdown table. `backbone_names` applies to the job `images`."""
    for name in backbone_names or ():
        validate_choice("backbone with a peer", name, [*OPEN_CLIP_NAMES, *weights.DINOV2_MODELS])
    device = devices.select_device(runtime.device)
    files = image_directory.find_images([directory or demo.unpack_demo(runtime.cache / "data")])
    if not files:
        raise InputError(f"{directory} has no images")
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0))
    files = [files[index] for index in order.tolist()]
    versions = f"torch {torch.__version__}, open_clip {open_clip.__version__}"
    print(f"On {devices.describe_device(device)}, with {versions}.\n")
    print("| Work | Peer | Our seconds | Its seconds | Ratio |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary:
        context = Context(files, device, Path(temporary), backbone_names or DEFAULT_BACKBONES)
        for name in job_names or JOBS:
            for work, peer, seconds, peer_seconds in JOBS[name](context):
                numbers = f"{seconds:.2f} | {peer_seconds:.2f} | {peer_seconds / seconds:.1f}"
                print(f"| {work} | {peer} | {numbers} |", flush=True)
