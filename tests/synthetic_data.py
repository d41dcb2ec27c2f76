"""Small synthetic data sets, each in its official layout."""

import functools
import io
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file
from scipy.io import savemat

from din_cocoa import data, methods
from din_cocoa.config import get_setting_names
from din_cocoa.inputs import image_decoding
from din_cocoa.sources import cub, domainnet, iwildcam, pacs

ROOT = Path(__file__).parent.parent
CLASSES = ("badger", "deer", "elk", "hare", "owl", "red_fox")
# In label order
DOMAINNET = ("airplane", "axe", "teddy-bear", "The_Eiffel_Tower", "t-shirt", "zebra", "zigzag")
QUICK_DIN = ("--min-steps", 2, "--prompt-epochs", 2, "--tasks", 2)
QUICK_COCOA = ("--min-steps", 3, "--gan-width", 16, "--synthetic", 10, "--classifier-epochs", 1)
QUICK_COCOA += ("--gan-min-steps", 3)


def get_short_schedule_flags(method):
    return (
        ("--min-steps", 2)
        if "min_steps" in get_setting_names(methods.CONTINUAL[method].fast)
        else ()
    )


def encode_image(name, *details, kind="PNG"):
    """A pattern that depends on the class, with noise that depends on the rest."""
    pattern = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 216, (2, 2, 3))
    noise = np.random.default_rng(zlib.crc32(repr((name, details)).encode())).integers(
        0, 40, (32, 32, 3)
    )
    Image.fromarray((pattern.repeat(16, 0).repeat(16, 1) + noise).astype(np.uint8)).save(
        file := io.BytesIO(), kind
    )
    return file.getvalue()


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_photos(root, domains="abc", classes=CLASSES, count=2):
    return write_files(
        root,
        {
            f"{d}/{c}/{i}.png": encode_image(c, d, i)
            for d in domains
            for c in classes
            for i in range(count)
        },
    )


def create_zip(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def create_tar(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member, content = (
                tarfile.TarInfo(name),
                content.encode() if isinstance(content, str) else content,
            )
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def create_listed_images(domain, classes, parts, first_label=0):
    """Image files, and the list file of each part."""
    files, lists = {}, dict.fromkeys(parts, b"")
    for label, name in enumerate(classes, first_label):
        for part in parts:
            files[f"{domain}/{name}/{part}.jpg"] = encode_image(name, domain, part, kind="JPEG")
            lists[part] += f"{domain}/{name}/{part}.jpg {label}\n".encode()
    return files, lists


def encode_mat(**arrays):
    savemat(file := io.BytesIO(), arrays)
    return file.getvalue()


def create_domainnet_files():
    served = {}
    for domain, archive in domainnet.ARCHIVES.items():
        files, lists = create_listed_images(domain, DOMAINNET, ("train", "test"))
        served[archive.path] = create_zip(files)
        served |= {f"domainnet/txt/{domain}_{part}.txt": text for part, text in lists.items()}
        _, subset_lists = create_listed_images(domain, DOMAINNET[:4], ["train"])
        served[f"labeled_source_images_{domain}.txt"] = subset_lists["train"]
    random = np.random.default_rng(0)
    vectors = {name: random.normal(size=300).astype(np.float32) for name in DOMAINNET}
    np.save(file := io.BytesIO(), vectors)
    return served | {"w2v_domainnet.npy": file.getvalue()}


def create_pacs_files():
    served, images = {}, {}
    for domain in pacs.ARCHIVE.members:
        classes, parts = ("dog", "elephant", "giraffe"), ("train", "crossval", "test")
        files, lists = create_listed_images(domain, classes, parts, first_label=1)
        images |= {f"repository/PACS/{name}": content for name, content in files.items()}
        served |= {f"{domain}_{part}_kfold.txt": text for part, text in lists.items()}
    return served | {pacs.ARCHIVE.path: create_zip(images)}


def create_cub_files():
    birds = "001.Black_footed_Albatross 002.Laysan_Albatross 003.Sooty 004.Groove_billed_Ani"
    birds = [*birds.split(), "012.Blackbird"]
    rows = [(f"{c}/{i}.jpg", label, i % 2) for label, c in enumerate(birds, 1) for i in range(4)]
    files = {f"images/{path}": encode_image(path[:3], path, kind="JPEG") for path, _, _ in rows}
    for column, name in enumerate(("images", "image_class_labels", "train_test_split")):
        files[f"{name}.txt"] = "".join(f"{n} {row[column]}\n" for n, row in enumerate(rows, 1))
    files["classes.txt"] = "".join(f"{n} {name}\n" for n, name in enumerate(birds, 1))
    attributes = "".join(f"{n} {n * n} 50\n" for n in range(5))
    files["attributes/class_attribute_labels_continuous.txt"] = attributes
    return {cub.ARCHIVE.path: create_tar({f"CUB_200_2011/{name}": files[name] for name in files})}


def create_iwildcam_files():
    rows = [("train", 3, y) for y in range(4)]  # split, camera and label
    rows += [("train", 7, 0), ("train", 7, 3), ("val", 8, 1), ("id_test", 3, 1)]
    rows += [("test", 9, 0), ("test", 9, 0), ("test", 11, 2)]
    files = {
        f"train/{i}.jpg": encode_image(str(y), i, kind="JPEG") for i, (_, _, y) in enumerate(rows)
    }
    lines = [f"{i},{split},{camera},{y},{i}.jpg\n" for i, (split, camera, y) in enumerate(rows)]
    files["metadata.csv"] = ",split,location,y,filename\n" + "".join(lines)
    files["categories.csv"] = (
        "y,category_id,name\n0,0,empty\n1,2,mazama a\n2,3,mazama b\n3,9,puma\n99999,5,end\n"
    )
    english_names = b"y,english\n0,empty\n1,brocket\n2,brocket\n3,puma\n99999,\n"
    return {iwildcam.ARCHIVE.path: create_tar(files), "labels.csv": english_names}


def create_xlsa_files():
    random = np.random.default_rng(0)
    labels = np.array([3, 1, 2, 4, 5] * 4)  # the unseen classes, 1 and 4, are not the last
    is_unseen = np.isin(labels, [1, 4])
    rows = np.arange(1, 21, dtype=np.uint16)
    splits = {
        "att": random.random((6, 5)),
        "trainval_loc": rows[~is_unseen & (rows <= 15), None],
        "test_seen_loc": rows[~is_unseen & (rows > 15), None],
        "test_unseen_loc": rows[is_unseen, None],
    }
    names = {"allclasses_names": np.array([[name] for name in "edcba"], object)}
    features = np.arange(20) + random.random((8, 20)) / 2
    served = {}
    for archive, sets, extra in [("xlsa17", "AWA2 CUB SUN", names), ("cvpr18xian", "FLO", {})]:
        files = {"res101.mat": encode_mat(features=features, labels=labels[:, None])}
        files["att_splits.mat"] = encode_mat(**splits, **extra)
        members = {
            f"{archive}/data/{s}/{name}": files[name] for s in sets.split() for name in files
        }
        served[f"{archive}.zip"] = create_zip(members)
    return served


@functools.cache
def create_mirror_files():
    """Every named data set, as the files that a mirror of it would serve."""
    served = create_domainnet_files() | create_pacs_files() | create_cub_files()
    return served | create_iwildcam_files() | create_xlsa_files()


def load_demo_images():
    with zipfile.ZipFile(ROOT / "demo" / "images.zip") as archive:
        files = [io.BytesIO(archive.read(name)) for name in archive.namelist()[-1::-300]]
    images = [image_decoding.open_image(file) for file in files]
    return [*images, data.corrupt(images[0], "fog", 5, 0)]


def write_fixed_weights(file, vision):
    """A bare file of a small CLIP, whose values depend on no library's initialisation."""
    text = {"width": 64, "heads": 1, "layers": 1}
    weights = open_clip.CLIP(16, vision | {"image_size": 32}, text).state_dict()
    for name, tensor in weights.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(size=tensor.shape)
        scale = (3 / tensor[0].numel()) ** 0.5 if tensor.dim() > 1 else 0.02
        is_gain = tensor.dim() == 1 and name.endswith(("weight", "running_var"))
        tensor.copy_(torch.tensor(values * scale + (1 if is_gain else 0)))
    weights["logit_scale"].fill_(4.6)
    save_file(weights, file)
    return file
