"""The registry of named data sets. Each is defined in `sources/`."""

from din_cocoa.config import Run, RuntimeConfig
from din_cocoa.inputs.splits import Split, is_source  # noqa: F401  for readers added to this file
from din_cocoa.sources import cub, demo, domainnet, folders, iwildcam, pacs, xlsa
from din_cocoa.sources.dataset import Dataset, Home
from din_cocoa.utils import downloads

DATA = {
    "demo": demo.DEMO,
    "domainnet": domainnet.DOMAINNET,
    "domainnet126": domainnet.DOMAINNET126,
    "domainnet-ls": domainnet.DOMAINNET_LS,
    "iwildcam": iwildcam.IWILDCAM,
    "cub-c": cub.CUB_CORRUPTIONS,
    "pacs": pacs.PACS,
    "awa2": xlsa.create_dataset("xlsa17"),
    "flo": xlsa.create_dataset("cvpr18xian"),
    "sun": xlsa.create_dataset("xlsa17"),
    "cub": xlsa.create_dataset("xlsa17"),
}


def read_user_data(run: Run, home: Home) -> Split:
    return folders.create_split(folders.read_rows(run), run)


def get_dataset(name: str) -> Dataset:
    """An entry of DATA, or the defaults for a user's directory or table."""
    return DATA.get(name) or Dataset(read_user_data, targets=(), is_published=False)


def load_dataset(run: Run, runtime_config: RuntimeConfig) -> Split:
    """Every image that the data set lists for this run, downloaded if necessary."""
    dataset = get_dataset(run.data)
    home = dataset.get_home(runtime_config)
    downloads.fetch_missing(dataset.archives(run), home.folder, home.mirror)
    return dataset.read(run, home)
