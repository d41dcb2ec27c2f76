"""The demo images, which ship with the package."""

from pathlib import Path

from din_cocoa import data
from din_cocoa.config import Run
from din_cocoa.inputs.splits import Split, is_source
from din_cocoa.sources import folders
from din_cocoa.sources.dataset import Dataset, Home
from din_cocoa.utils import downloads
from din_cocoa.utils.serialization import lock_file

STYLES = ("ink", "flat", "outlined", "shaded")


def unpack_demo(cache: Path) -> Path:
    archive = Path(data.__file__).with_name("demo") / "images.zip"
    root = cache / f"demo-{downloads.compute_sha256(archive)[:8]}"
    if not (root / STYLES[-1]).exists():
        root.mkdir(parents=True, exist_ok=True)
        with lock_file(root / ".lock"):
            downloads.unpack_archive(archive, root, STYLES)
    return root


def read_demo(run: Run, home: Home) -> Split:
    classes, records = folders.read_domains(unpack_demo(home.cache))
    train = [record for record in records if is_source(record.domain, run)]
    return Split(classes, train, [record for record in records if record.domain == run.target])


DEMO = Dataset(read_demo, STYLES, is_published=False)
