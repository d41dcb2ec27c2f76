"""DomainNet (Peng et al.), and its 126-class subset (Saito et al.)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from din_cocoa.config import ZERO_SHOT_SETTINGS, Run, RuntimeConfig
from din_cocoa.inputs import class_names
from din_cocoa.inputs.records import Record
from din_cocoa.inputs.splits import Split, is_source, select_classes
from din_cocoa.sources.dataset import GITHUB, Dataset, Home, create_split, read_image_list
from din_cocoa.utils import downloads
from din_cocoa.utils.downloads import Download
from din_cocoa.utils.errors import InputError

PUBLISHER_URL = "https://csr.bu.edu/ftp/visda/2019/multi-source"
SUBSET_URL = f"{GITHUB}/VisionLearningGroup/SSDA_MME/e244d5e03659774db20c4571e6cc1c4875f24285"
ARCHIVE_CHECKSUMS = {  # path: (bytes, SHA-256)
    "groundtruth/clipart.zip": (
        1270909081,
        "f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
    ),
    "infograph.zip": (
        4338659804,
        "891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
    ),
    "groundtruth/painting.zip": (
        3679366174,
        "fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
    ),
    "quickdraw.zip": (
        459920701,
        "9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84",
    ),
    "real.zip": (6062039589, "d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63"),
    "sketch.zip": (2633992926, "23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc"),
}
ARCHIVES = {
    Path(path).stem: Download(PUBLISHER_URL, path, size, sha256, members=(Path(path).stem,))
    for path, (size, sha256) in ARCHIVE_CHECKSUMS.items()
}
LIST_CHECKSUMS = {
    "clipart_train": "affdadf5f95a7583e6b98030a3d35007e2613ee4dd942393c5a705ec2b429312",
    "clipart_test": "62c8e36aaba1c41ad9e249099739707220a44c08f167b37ef420f34a31628a6b",
    "infograph_train": "36b44cbd41a2915e0dc73b4f4be8862a6f3c220f93c8d63fb2439beeae3aefda",
    "infograph_test": "413cfa54ac92e7e6b242f4f09fbd9c8ace85c4deaf3cb6c81ff6b68264460136",
    "painting_train": "f1da38d50a702fddf1329f85bc607d7a2abcae7e6aec75e1fd49cc1bd340d47b",
    "painting_test": "11472b13b5188e09f06918b12eebb660588c97a20e43e268d9b02e3e37eb8f97",
    "quickdraw_train": "3a5edd3bc215772010eebc87f158707703dd7e48091d13b816af81326a9d1c0f",
    "quickdraw_test": "2a00a60650a453c65c356da748fec54084a197272137c440e7d52d08947357bf",
    "real_train": "19d483256d24aef19e581b65eda8333fd918aef3eb733fe499ff384120e3a289",
    "real_test": "2b3f75bcde309aeb5931292084b2162e936b5f189e3bb1ad716f0f74c460864c",
    "sketch_train": "72f4bc6afa5702a1ccba800d0053c1427de87439dfaf246dbc9a2e71abfec54f",
    "sketch_test": "3fb48fca18c507c4321f007c3f62b308ec232ff6928cbfe2af64e76ec366e840",
}
SUBSET_CHECKSUMS = {
    "clipart": "8f241bd8400c2e1676c8ff96a63b8917e488cc318cbcc4e97883d15567d03d92",
    "painting": "eafd460aa2fcc401b179ec3ca30f2519bf5977f94479be8d4def9cfeeba995e0",
    "real": "7a6e2eb06c4540acfbecb256be5cc2b40e5cb51ac407c87322b9801891def899",
    "sketch": "27f361fe47db52c522f84d7c0faf7801fe0e632ef9d2585cb31f68f794cb3d36",
}
FOUR_DOMAINS = tuple(SUBSET_CHECKSUMS)
WORD2VEC = Download(
    f"{GITHUB}/mancinimassimiliano/CuMix/8a1cf3a5071e12ca4eee0fcf2e55edb9fdef48f4/data/DomainNet",
    "w2v_domainnet.npy",
    sha256="0283d32c6d7ee9c35384ed0635815934eba3ecc376092daeb6f2292de38d7fbe",
)
# The split of Mancini et al.
UNSEEN_CLASSES = """
airplane asparagus axe bandage beard blueberry boomerang bracelet bread cake campfire cloud
dolphin donut elbow finger giraffe grapes hamburger helicopter hurricane ladder lightning marker
megaphone moon motorbike octopus onion parrot peanut peas rainbow rollerskates sailboat scissors
skateboard skyscraper snowman suitcase sweater tooth tornado watermelon windmill
""".split()
# CuMix's (feature_mix, mix_beta) for each target
MIXING = {"painting": (1.0, 2.0), "clipart": (0.5, 2.0)}
MIXING |= dict.fromkeys(("sketch", "quickdraw", "infograph"), (2.0, 1.0))


def list_sources(run: Run, domains: Sequence[str] | None) -> list[str]:
    """By default, the DIN paper's four domains, or all six outside the continual setting."""
    defaults = FOUR_DOMAINS if run.setting == "continual" else tuple(ARCHIVES)
    domains = list(dict.fromkeys([*(domains or defaults), run.target]))
    return [domain for domain in domains if is_source(domain, run)]


def list_archives(run: Run, domains: Sequence[str] | None = None) -> list[Download]:
    return [ARCHIVES[domain] for domain in sorted({*list_sources(run, domains), run.target})]


def read_domainnet(run: Run, home: Home, domains: Sequence[str] | None = None) -> Split:
    def read_records(domain: str, part: str) -> list[Record]:
        name = f"{domain}_{part}"
        download = Download(PUBLISHER_URL, f"domainnet/txt/{name}.txt", sha256=LIST_CHECKSUMS[name])
        return read_image_list(download, domain, home, whole=run.setting != "continual")  # as CuMix

    train = [
        record for domain in list_sources(run, domains) for record in read_records(domain, "train")
    ]
    test = read_records(run.target, "test")
    if run.setting in ZERO_SHOT_SETTINGS:  # unseen classes are scored on both lists
        target_train = read_records(run.target, "train")
        test = [r for r in target_train if r.path.parent.name in UNSEEN_CLASSES] + test
    split = create_split(train, test)
    if run.setting == "continual":  # the paper drops the last class, to have 8 tasks of 43
        return select_classes(
            split, [i for i, name in enumerate(split.classes) if name != "zigzag"]
        )
    unseen = [label for label, name in enumerate(split.classes) if name in UNSEEN_CLASSES]
    return replace(split, unseen=unseen)


def read_domainnet126(run: Run, home: Home) -> Split:
    def read_records(domain: str) -> list[Record]:
        name = f"labeled_source_images_{domain}.txt"
        download = Download(f"{SUBSET_URL}/data/txt/multi", name, sha256=SUBSET_CHECKSUMS[domain])
        return read_image_list(download, domain, home, whole=run.setting != "continual")

    train = [
        record for domain in list_sources(run, FOUR_DOMAINS) for record in read_records(domain)
    ]
    return create_split(train, read_records(run.target))


def get_setting_changes(run: Run) -> dict[str, Any]:
    """COCOA's Appendix B, and CuMix's protocol where that is silent."""
    if run.recipe != "paper":
        return {}
    synthetic = {"painting": 2000, "infograph": 1500}.get(run.target, 1000)
    changes: dict[str, Any] = {"gan_width": 4096, "synthetic": synthetic}
    if run.setting != "continual":  # an epoch is one pass over the smallest source domain
        steps = 1320 if run.target == "clipart" else 1213
        changes["epoch_steps"] = 719 if run.data == "domainnet-ls" else steps
    if run.target in MIXING:
        changes["feature_mix"], changes["mix_beta"] = MIXING[run.target]
    return changes


def load_word2vec(classes: Sequence[str], runtime_config: RuntimeConfig) -> Tensor:
    file = DOMAINNET.get_home(runtime_config).fetch_file(WORD2VEC)
    if downloads.compute_sha256(file) != WORD2VEC.sha256:
        raise InputError(f"{file} has the wrong checksum, so it is not unpickled: delete it")
    table = np.load(file, allow_pickle=True, encoding="latin1").item()
    vectors = {class_names.normalize_name_loosely(name): row for name, row in table.items()}
    names = [class_names.normalize_name_loosely(name) for name in classes]
    if unknown := [name for name in names if name not in vectors]:
        raise InputError(
            f"--vectors word2vec has only DomainNet's names, not {unknown[0]!r}: use --vectors clip"
        )
    return torch.tensor(np.stack([vectors[name] for name in names])).float()


DOMAINNET = Dataset(
    read_domainnet,
    targets=("sketch", "clipart", "painting", "infograph", "quickdraw"),
    other_targets=("real",),
    continual_targets=("sketch", "clipart", "painting"),
    folder="domainnet",
    archives=list_archives,
    images=230_000,
    tasks=8,
    paper_vectors="word2vec",
    changes=get_setting_changes,
    hint="The lists need clipart.zip and painting.zip from the publisher's groundtruth/ directory.",
)
DOMAINNET_LS = replace(
    DOMAINNET,
    read=partial(read_domainnet, domains=("real", "painting")),
    archives=partial(list_archives, domains=("real", "painting")),
    targets=("sketch", "clipart", "infograph", "quickdraw"),
    other_targets=(),
    continual_targets=(),
    prefers_setting=True,
)
DOMAINNET126 = replace(
    DOMAINNET,
    read=read_domainnet126,
    archives=partial(list_archives, domains=FOUR_DOMAINS),
    targets=("sketch", "clipart", "painting"),
    images=145_000,
    tasks=7,
)
