"""PACS (Li et al.), with its official lists."""

from din_cocoa.config import Run
from din_cocoa.inputs.records import Record
from din_cocoa.inputs.splits import Split, is_source
from din_cocoa.sources.dataset import GITHUB, Dataset, Home, create_split, read_image_list
from din_cocoa.utils.downloads import Download

LISTS_URL = f"{GITHUB}/DeLightCMU/RSC/bf6d280c5d74910f009ea8963c59167252659666"
ARCHIVE = Download(
    "https://github.com/MachineLearning2020/Homework3-PACS/archive",
    "d586a6cf3db84896fb6cc465c7bf51bdaf6d65d8.zip",
    members=("art_painting", "cartoon", "photo", "sketch"),
)
LIST_CHECKSUMS = {
    "art_painting_train": "f2b08879408bc8951cb4e6d79a0ecf8f12c2f9ebd7933499922b87c4e96cd67e",
    "art_painting_crossval": "107df27227941f75cbc871a8db483d9f550d537c925aaaca8cd18eb9cc79c500",
    "art_painting_test": "4943fe963e2096e55f15ec83e186007fe4bb51e85b84c5ec040528281a9affeb",
    "cartoon_train": "937e5927d409b3c3aa1f925414dfadf107a3ea734c1f6318fd1223ecbec2449c",
    "cartoon_crossval": "a3e6ad7b3906fda800f7b2f3c34cf9f5702ddc40375ab99cc7a181d14c5330af",
    "cartoon_test": "a515fc79fdc21c42d66f4286161dd37da079ef0360c5728800b959f1558f72df",
    "photo_train": "4666345041ae3dd447427d46ef8a2b698a4467205dfc0bd0fd0aff636b38ba41",
    "photo_crossval": "94bf87cf84141c9a3b7a5748fd88f910127c73bb471546d585dd9a21be6762f0",
    "photo_test": "9c5a0b350154c390d7ca73c3b67eba27116ac56d1f4c49b3d642da2b6db3df3e",
    "sketch_train": "e4b4df3a95f67c65cb4a6daff0baa26954ab622e88df84cd76f839daad601539",
    "sketch_crossval": "eca14c0838824751024868e0e6ecc7380ad0f77dc327ecd3a1f948bdebf92509",
    "sketch_test": "d03f5d6d35c24abd3321bab3f7f14364f91069c491f99966cc841c64a8e715ef",
}
PAPER_CHANGES = {  # CuMix's protocol, which COCOA's appendix follows
    "encoder_epochs": 30.0,
    "epoch_steps": 100,
    "decay_fraction": 25 / 30,
    "encoder_batch": 96,
    "encoder_lr": 1e-3,
    "encoder_decay": 1e-4,
    "semantic_weight": 3.0,
    "nesterov": False,
    "train_batch_norm": False,
    "augment": False,
    "image_mix": 0.1,
    "feature_mix": 3.0,
    "mix_beta": 0.6,
    "mix_epochs": 10.0,
}


def read_pacs(run: Run, home: Home) -> Split:
    def read_records(domain: str, part: str) -> list[Record]:
        name = f"{domain}_{part}"
        url = f"{LISTS_URL}/Domain_Generalization/data/correct_txt_lists"
        download = Download(url, f"{name}_kfold.txt", sha256=LIST_CHECKSUMS[name])
        return read_image_list(download, domain, home, first_label=1, whole=True)

    sources = [domain for domain in ARCHIVE.members if is_source(domain, run)]
    train = [record for domain in sources for record in read_records(domain, "train")]
    validation = [record for domain in sources for record in read_records(domain, "crossval")]
    return create_split(train, read_records(run.target, "test"), validation)


PACS = Dataset(
    read_pacs,
    targets=("photo", "art_painting", "sketch", "cartoon"),
    folder="pacs",
    archives=lambda run: [ARCHIVE],
    images=10_000,
    tasks=3,
    setting="dg",
    prefers_setting=True,
    paper_backbone="resnet18",
    changes=lambda run: PAPER_CHANGES if run.recipe == "paper" else {},
)
