"""A set of images in each form that methods read: frozen features, or pixels."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from din_cocoa.encoders.feature_extraction import EncodedImages, FeatureExtractor
from din_cocoa.encoders.pixel_cache import PixelCache, decode_images
from din_cocoa.inputs import splits
from din_cocoa.inputs.records import Record

ROTATED_IMAGES = 300  # each is encoded at four quarter turns


class FeatureSet:
    """For a data set without images. A record's file name is its row in `table`."""

    def __init__(self, records: list[Record], table: Tensor) -> None:
        self.records = records
        self.features = table[[int(record.path.name) for record in records]]


class ImageSet:
    """Each form is computed on first use."""

    def __init__(
        self,
        encoded: EncodedImages,
        extractor: FeatureExtractor,
        pixel_cache: PixelCache | None = None,
    ) -> None:
        self.records, self.digests, self.encoded_rows = encoded  # the rows may be absent
        self.extractor = extractor
        self.pixel_cache = pixel_cache

    def __len__(self) -> int:
        return len(self.records)

    def select(self, indices: Sequence[int]) -> "ImageSet":
        if len(indices) == len(self):
            return self
        records = [self.records[index] for index in indices]
        digests = [self.digests[index] for index in indices]
        rows = [table[list(indices)] for table in self.encoded_rows]
        return ImageSet(EncodedImages(records, digests, rows), self.extractor, self.pixel_cache)

    def sample_per_class(self, limit: int, per_domain: bool = True) -> "ImageSet":
        return self.select(splits.sample_indices(self.records, limit, per_domain))

    @property
    def labels(self) -> Tensor:
        return torch.tensor([record.label for record in self.records], dtype=torch.long)

    @property
    def rows(self) -> list[Tensor]:
        """Each encoder's output."""
        if not self.encoded_rows:
            encoded = self.extractor.extract(self.records)
            if len(encoded.records) < len(self):
                raise OSError("an image file changed during the run; start the run again")
            self.encoded_rows = encoded.rows
        return self.encoded_rows

    @cached_property
    def views(self) -> list[Tensor]:
        """Frozen features. The first view is the one that is compared with text."""
        return self.extractor.backbone.split_views(self.rows)

    @cached_property
    def features(self) -> Tensor:
        """The first view, followed by any second encoder's views, each then of unit norm."""
        if len(self.rows) == 1:
            return self.views[0]
        return torch.cat([F.normalize(view.float(), dim=1) for view in self.views], 1)

    @cached_property
    def pixels(self) -> list[Tensor]:
        """A uint8 square [H, W, 3] for each image."""
        encoder = self.extractor.backbone.first
        if self.pixel_cache:
            return self.pixel_cache.load(self.records, self.digests, encoder)
        return [torch.tensor(array) for array in decode_images(self.records, encoder)]

    def get_inputs(self, whole_nets: bool) -> list[Tensor] | Tensor:
        """The input of CLIP's whole image tower, or of its last projection."""
        if whole_nets:
            return self.pixels
        return self.rows[0][:, : self.extractor.backbone.clip.widths[0]]

    def extract_rotations(self) -> tuple[Tensor, Tensor]:
        """Features of some rotated images, and their turns. All targets select the same files."""
        sample = sorted(self.records, key=splits.get_sampling_key)[:ROTATED_IMAGES]
        records = [record._replace(turns=turns) for record in sample for turns in range(4)]
        rotated = ImageSet(self.extractor.extract(records), self.extractor)
        return rotated.features, torch.tensor([record.turns for record in rotated.records])
