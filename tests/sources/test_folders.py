"""Users' directories and tables, in the layouts of public data sets."""

import itertools
import shutil

import pytest
from synthetic_data import CLASSES, QUICK_COCOA, encode_image, write_files, write_photos

from din_cocoa.cli.experiment_commands import create_experiment_parser
from din_cocoa.config import RuntimeConfig
from din_cocoa.experiments import planning, run_data
from din_cocoa.utils.errors import InputError

ANIMALS = ["deer", "hare", "owl", "train"]  # the last is also the name of a split
DOMAINS = ["amazon", "webcam"]
SPLITS = ["train", "val", "test"]


def write_layout(root, pattern, domains=DOMAINS, splits=SPLITS, classes=ANIMALS):
    """Each file contains its own path. `pattern` has {d}, {s} and {c} for the three names."""
    triples = itertools.product(domains, splits, classes)
    names = {f"{pattern.format(d=d, s=s, c=c)}/0.jpg" for d, s, c in triples}
    return write_files(root / "data", {name: name for name in names})


@pytest.fixture
def load_splits(tmp_path, create_tiny_clip):
    def plan_and_load(*arguments):
        flags = [
            "--cache",
            tmp_path / "cache",
            "--backbone",
            create_tiny_clip()[1],
            "--device",
            "cpu",
        ]
        parsed = create_experiment_parser().parse_args(list(map(str, [*arguments, *flags])))
        runtime_config = RuntimeConfig(cache=tmp_path / "cache")
        runs = planning.plan_runs(parsed)
        return {run.target: run_data.load_split(run, runtime_config)[0] for run in runs}

    return plan_and_load


def list_directories(records, split):
    """The distinct paths of the records, with each one's own class replaced by {c}."""
    paths = (r.path.read_text().rpartition(f"/{split.classes[r.label]}/") for r in records)
    return sorted({f"{head}/{{c}}/{tail}".removesuffix("/0.jpg") for head, _, tail in paths})


@pytest.mark.parametrize("pattern, splits, train, validation, test", [
    ("{d}/{c}", [""], "amazon/{c}", "", "webcam/{c}"),
    ("{d}/images/{c}", [""], "amazon/images/{c}", "", "webcam/images/{c}"),
    ("kfold/{d}/{c}", [""], "kfold/amazon/{c}", "", "kfold/webcam/{c}"),
    ("test/{d}/{c}", [""], "test/amazon/{c}", "", "test/webcam/{c}"),
    ("{d}/{c}/seq1", [""], "amazon/{c}/seq1", "", "webcam/{c}/seq1"),
    ("{d}/{s}/{c}", SPLITS, "amazon/train/{c}", "amazon/val/{c}", "webcam/test/{c}"),
    ("{s}/{d}/{c}", SPLITS, "train/amazon/{c}", "val/amazon/{c}", "test/webcam/{c}"),
    ("{d}/{c}/{s}", ["Training", "Test"], "amazon/{c}/Training", "", "webcam/{c}/Test"),
    ("{d}/{s}/{c}", ["train", "val"], "amazon/train/{c}", "amazon/val/{c}", "webcam/val/{c}"),
    ("{d}/{s}/{c}", ["train", "crossval", "test", "full"],
     "amazon/train/{c}", "amazon/crossval/{c}", "webcam/test/{c}"),
])  # fmt: skip
def test_domain_layouts(tmp_path, load_splits, pattern, splits, train, validation, test):
    root = write_files(
        write_layout(tmp_path, pattern, splits=splits), {"list.txt": "", "logo.png": ""}
    )
    by_target = load_splits(root, "all")
    split = by_target["webcam"]
    assert (list(by_target), split.classes) == (DOMAINS, ANIMALS)
    parts = [list_directories(part, split) for part in (split.train, split.validation, split.test)]
    assert parts == [[train], validation.split(), [test]]


@pytest.mark.parametrize("pattern, splits", [
    ("{s}/{c}", SPLITS),
    ("{s}/images/{c}", ["Train", "valid", "Test"]),
    ("set/{s}/{s}/{c}", ["seg_train", "seg_val", "seg_test"]),
])  # fmt: skip
def test_split_layouts_train_only_on_train(tmp_path, load_splits, pattern, splits):
    root = write_layout(tmp_path, pattern, splits=splits)
    train, validation, test = ([pattern.format(s=name, c="{c}")] for name in splits)
    for arguments, expected_test, expected_validation in [
        ([], test, validation),
        ([splits[2], "--validate"], validation, []),
        ([splits[1]], validation, []),
    ]:
        (split,) = load_splits(root, *arguments).values()
        parts = [
            list_directories(part, split) for part in (split.train, split.test, split.validation)
        ]
        assert parts == [train, expected_test, expected_validation]
    with pytest.raises(InputError, match="unknown target"):
        load_splits(root, splits[0])


def test_layout_flag_selects_the_class_level(tmp_path, load_splits):
    root = write_layout(tmp_path, "{c}/{d}")
    split = load_splits(root, "webcam", "--layout", "class")["webcam"]
    assert split.classes == ANIMALS and {record.domain for record in split.train} == {"amazon"}


def test_ambiguous_layout_asks_for_the_flag(tmp_path, load_splits):
    root = write_layout(tmp_path, "{d}/{s}/{c}", splits=["indoor", "outdoor"])
    with pytest.raises(InputError, match="--layout 2 for indoor, outdoor; or --layout 3 for deer"):
        load_splits(root, "webcam")
    assert len(load_splits(root, "webcam", "--layout", 3)["webcam"].test) == 8


@pytest.mark.parametrize("pattern, flags, message", [
    ("{d}/images/{c}", ["--layout", 2], "only one class, 'images'"),
    ("{d}/owl", [], "only one class, 'owl'"),
    ("{d}/{d}_{c}", [], "all differ from those trained on"),
    ("{c}", [], "it needs two domains, or two splits"),
])  # fmt: skip
def test_unusable_layouts_are_refused(tmp_path, load_splits, pattern, flags, message):
    with pytest.raises(InputError, match=message):
        load_splits(write_layout(tmp_path, pattern), "all", *flags)


@pytest.mark.parametrize("pattern, setting, target, expected", [
    ("{d}/{c}", "zsldg", "webcam", ["webcam/{c}"]),
    ("{s}/{c}", "zsl", "test", ["test/{c}"]),
    ("{d}/{s}/{c}", "zsl", "webcam", ["webcam/test/{c}"]),
    ("{d}/{c}", "zsl", "webcam", []),
])  # fmt: skip
def test_seen_test_images_are_never_trained_on(
    tmp_path, load_splits, pattern, setting, target, expected
):
    root = write_layout(tmp_path, pattern)
    split = load_splits(root, target, "--method", "cocoa", "--setting", setting)[target]
    assert list_directories(split.seen_test, split) == expected
    assert {record.label for record in split.seen_test + split.validation}.isdisjoint(split.unseen)


def test_target_with_other_classes_supplies_the_unseen_ones(tmp_path, load_splits):
    root = write_layout(tmp_path, "{s}/{s}_{c}", splits=["train", "test"], classes=CLASSES[:3])
    split = load_splits(root, "test", "--method", "cocoa", "--layout", 2)["test"]
    assert (split.unseen, len(split.train), len(split.test)) == ([0, 1, 2], 3, 3)


def test_table_with_sites_and_splits_takes_a_split_as_target(tmp_path, load_splits):
    rows = [("1", "Train"), ("2", "train"), ("2", "id_val"), ("3", "val"), ("4", "test")]
    files = {f"{d}{s}{c}.jpg": f"{c},{d},{s}" for d, s in rows for c in ANIMALS}
    table = "".join(f"{name},{cells}\n" for name, cells in files.items())
    write_files(tmp_path, files | {"t.csv": f"path,class,domain,split\n{table}"})
    split = load_splits(tmp_path / "t.csv", "test")["test"]
    domains = [
        sorted({r.domain for r in part}) for part in (split.train, split.validation, split.test)
    ]
    assert domains == [["1", "2"], ["3"], ["4"]]


def test_table_gives_the_result_of_the_equivalent_directory(
    photo_directory, run_experiment, tmp_path
):
    rows = []
    for index, file in enumerate(sorted(photo_directory.rglob("*.png"), reverse=True)):
        write_files(tmp_path, {f"table/{index}.png": file.read_bytes()})
        rows.append(f"{index}.png,{file.parent.name},{file.parent.parent.name}\n")
    write_files(tmp_path, {"table/labels.csv": "path,class,domain\n" + "".join(rows)})
    flags = ("c", "--method", "gda", "--limit", 1)
    from_table = run_experiment(tmp_path / "table/labels.csv", *flags, "--out", tmp_path / "other")
    from_directory = run_experiment(photo_directory, *flags)
    assert from_table["scores"] == from_directory["scores"]
    assert from_table["config"]["split"] == from_directory["config"]["split"]


def test_class_ids_need_class_names(photo_directory, run_command, run_experiment, tmp_path):
    expected = run_experiment(photo_directory, "c", "--method", "prototypes")
    root = shutil.copytree(photo_directory, tmp_path / "ids")
    ids = {name: f"n0{9 - index}000000" for index, name in enumerate(CLASSES)}
    for directory in list(root.glob("*/*")):
        directory.rename(directory.with_name(ids[directory.name]))
    code, _, err = run_command(root, "c", "--method", "prototypes")
    assert code == 1 and "ids such as 'n04000000': add --class-names" in err
    without_text = run_experiment(root, "c", "--method", "agg", "--setting", "dg", "--min-steps", 2)
    assert "agg" in without_text["scores"] and "frozen" not in without_text["scores"]

    write_files(tmp_path, {"names.csv": "".join(f"{ids[name]},{name}\n" for name in ids)})
    named = run_experiment(
        root, "c", "--method", "prototypes", "--class-names", tmp_path / "names.csv"
    )
    assert (named["classes"], named["scores"]) == (expected["classes"], expected["scores"])
    assert named["config"]["class_names"]["n09000000"] == "badger"


def test_task_classes_define_tasks_and_unseen_classes(photo_directory, run_experiment, tmp_path):
    file = write_files(tmp_path, {"tasks.txt": "owl, Red Fox, deer\nhare, badger\n"}) / "tasks.txt"
    continual = run_experiment(photo_directory, "c", "--method", "gda", "--task-classes", file)
    assert continual["classes"] == ["badger", "deer", "hare", "owl", "red_fox"]
    assert continual["tasks"] == [[1, 3, 4], [0, 2]]
    assert continual["config"]["task_classes"] == [["deer", "owl", "red_fox"], ["badger", "hare"]]
    file.write_text("hare, badger\n")
    zero_shot = run_experiment(
        photo_directory, "c", "--method", "cocoa", *QUICK_COCOA, "--task-classes", file
    )
    assert zero_shot["tasks"] == [[1, 2, 4, 5], [0, 3]]
    assert "2 unseen: badger, hare" in zero_shot["out"] and "harmonic_mean" in zero_shot["out"]


def test_templates_are_used_and_identify_the_run(photo_directory, run_experiment, tmp_path):
    file = write_files(tmp_path, {"templates.txt": "{} at night\n"}) / "templates.txt"
    default = run_experiment(photo_directory, "c", "--method", "frozen")
    custom = run_experiment(photo_directory, "c", "--method", "frozen", "--templates", file)
    assert custom["config"]["templates"] == ["{} at night"]
    assert (
        custom["directory"] != default["directory"]
        and custom["calibration"] != default["calibration"]
    )


def test_seed_selects_the_limited_sample(tmp_path, load_splits):
    root = write_photos(tmp_path / "data", "ab", count=5)
    samples = [
        load_splits(root, "b", "--limit", 1, "--seed", seed)["b"].train for seed in (1, 2, 1)
    ]
    assert samples[0] == samples[2] != samples[1]
    assert [record.label for record in samples[1]] == list(range(6))


def test_run_prints_its_split_before_training(photo_directory, run_experiment):
    write_files(photo_directory, {"a/_unlabeled/0.png": encode_image("any")})
    run = run_experiment(photo_directory, "c", "--method", "frozen")
    assert "6 classes: badger, deer, elk, hare and 2 more; in 5 tasks" in run["out"]
    assert "train: 24 images from a, b" in run["out"] and "held out: 12 images from c" in run["out"]
    assert run["err"].count("skipped 1 images in _unlabeled") == 1
