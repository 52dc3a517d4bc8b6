"""Finding which image goes with which mask, in the layouts that people use."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.analysis.errors import InputError, listed
from runner.tasks.builtin.data import layout
from runner.tasks.builtin.settings import FolderData

# Both in order of preference, for a data set that has several.
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "img_dir", "leftimg8bit", "inputs")
MASK_FOLDERS = (
    "masks", "mask", "segmentationclass", "labels", "label", "annotations", "annotation", "ann_dir",
    "segmentations", "segmentation", "trimaps", "ground_truth", "groundtruth", "gt", "targets",
    "gtfine",
)  # fmt: skip
_MASK_WORDS = "masks?|labels?|gt|seg|segmentation|annotation|anno?|target"
_MASK_MARK = re.compile(
    rf"[_\-. ]({_MASK_WORDS}|l|m|gtfine_labelids)$|^({_MASK_WORDS})[_\-. ]?(?![a-z])"
)
_MASK_BESIDE_IMAGE = re.compile(rf"[_\-. ]({_MASK_WORDS})$|^({_MASK_WORDS})[_\-. ]")
_IMAGE_MARK = re.compile(r"[_\-. ](image|img|sat|leftimg8bit)$|^(image|img)[_\-. ]?(?![a-z])")
_SUFFIXES = (*layout.IMAGE_SUFFIXES, layout.ARRAY_SUFFIX)


@dataclass(frozen=True)
class ImagePair:
    image: Path
    mask: Path
    label = ""
    """Only a video has a class of its own."""

    @property
    def files(self) -> tuple[Path, Path]:
        return self.image, self.mask


@dataclass(frozen=True)
class _File:
    path: Path
    split: str
    name: tuple[str, ...]
    """Its folders, less those that name its role or split, and then its stem."""


def find_pairs(data: FolderData) -> layout.Listing[ImagePair]:
    root = Path(data.root)
    files = layout.find_files(root, _SUFFIXES)
    pictures = [path for path in files if not layout.is_array(path)]
    images = _in_folders(root, pictures, "images", data.images, IMAGE_FOLDERS)
    masks = _in_folders(root, files, "masks", data.masks, MASK_FOLDERS)
    if not data.masks and all(layout.is_array(mask.path) for mask in masks):
        masks = _in_folders(root, pictures, "masks", None, MASK_FOLDERS) or masks
    if masks and not images:  # such as train/1.png beside train/masks/1.png
        taken = {mask.path for mask in masks}
        images = [_locate(root, path, None) for path in files if root / path not in taken]
    elif not masks or {image.path for image in images} <= {mask.path for mask in masks}:
        # such as 1.png beside 1_mask.png
        together = masks or _in_folders(root, files, "images", data.images, IMAGE_FOLDERS)
        together = together or [_locate(root, path, None) for path in files]
        masks = [file for file in together if _MASK_BESIDE_IMAGE.search(file.name[-1])]
        images = [file for file in together if not _MASK_BESIDE_IMAGE.search(file.name[-1])]
    images = [image for image in images if not layout.is_array(image.path)]
    if not images or not masks:
        raise InputError(_nothing_found(root, "masks" if images else "images"))

    notes, known = [], [image.path for image in images]
    for split in {image.split for image in images} - {mask.split for mask in masks}:
        if split in layout.HELD_OUT:
            images = [image for image in images if image.split != split]
            notes.append(f"The {split} images have no masks at all, so they are not used.")
    by_split = _match(images, masks)
    used = [pair.mask for pairs in by_split.values() for pair in pairs]
    stems = {mask.with_suffix("") for mask in used}
    if spare := [mask.path for mask in masks if mask.path.with_suffix("") not in stems]:
        names = listed([mask.name for mask in spare], 5)
        notes.append(f"{len(spare)} masks have no image, and are not used: {names}.")
    if unread := _unread(root, known + used + spare):
        notes.append(f"Not read as images or masks: {listed(unread, 5)}.")
    train, test, origin = layout.choose_split(by_split, root)
    if not test:
        if len(train) < 2:
            raise InputError(f"{root} has one image; training and scoring need at least two.")
        train, test = layout.hold_out_last(train, data.test_fraction)
        origin = f"the last by name, from {test[0].image.name}"
    return layout.Listing(train, test, origin, sorted(notes))


def _unread(root: Path, known: Iterable[Path]) -> list[str]:
    """The other files that could be data: in another format, or in a folder that was not chosen."""
    taken = set(map(os.path.abspath, known))
    return [
        str(path)
        for path in layout.find_files(root)
        if path.suffix.lower() not in ("", *layout.PAPERWORK_SUFFIXES)
        and os.path.abspath(root / path) not in taken
    ]


def _in_folders(
    root: Path, files: Sequence[Path], role: str, given: str | None, usual: Sequence[str]
) -> list[_File]:
    """The files under the folders of the given name, or else of the first usual name found."""
    if given and (root / given).is_dir():
        inside = layout.find_files(root / given, _SUFFIXES)
        found = [_locate(root / given, path, None) for path in inside]
    else:
        candidates = [layout.composed(given).lower()] if given else usual
        groups = (
            [_locate(root, path, name) for path in files if name in _words(path)]
            for name in candidates
        )
        found = next(filter(None, groups), [])
    if given and not found:
        raise InputError(f"data.{role}={given}: {root} has no such folder with images in it.")
    return found


def _words(path: Path) -> list[str]:
    """A file's folder names, with one such as train_images or trainannot read as two."""
    words = []
    for folder in path.parent.parts:
        folder = layout.composed(folder).lower()
        for split in sorted(layout.SPLITS, key=len, reverse=True):
            rest = re.sub(rf"^{split}[_\- ]?|[_\- ]{split}$", "", folder)
            rest = "annotations" if rest == "annot" else rest
            if rest != folder and rest in IMAGE_FOLDERS + MASK_FOLDERS:
                words += [split, rest]
                break
        else:
            words.append(folder)
    return words


def _locate(root: Path, path: Path, role_folder: str | None) -> _File:
    words = _words(path)
    split = next((word for word in words if word in layout.SPLITS), "")
    rest = [word for word in words if word not in (split, role_folder)]
    return _File(root / path, split, (*rest, layout.composed(path.stem).lower()))


def _match(images: Sequence[_File], masks: Sequence[_File]) -> dict[str, list[ImagePair]]:
    exact, unmarked = defaultdict(list), defaultdict(list)
    for mask in masks:
        exact[(mask.split, *mask.name)].append(mask.path)
        bare = (mask.split, *mask.name[:-1], _MASK_MARK.sub("", mask.name[-1]))
        unmarked[bare].append(mask.path)
    by_split, lonely = defaultdict(list), []
    owners: dict[Path, Path] = {}
    for image in images:
        name = (image.split, *image.name)
        bare = (*name[:-1], _IMAGE_MARK.sub("", name[-1]))
        found = exact.get(name) or unmarked.get(name) or unmarked.get(bare)
        # Some tools save each mask twice, as an image and as an array.
        found = [path for path in found or () if not layout.is_array(path)] or found
        if not found:
            lonely.append(str(image.path))
        elif len(found) > 1:
            raise InputError(f"{image.path} has two masks, {found[0]} and {found[1]}. Keep one.")
        elif (owner := owners.setdefault(found[0], image.path)) != image.path:
            raise InputError(f"{owner} and {image.path} share the mask {found[0]}. Keep one.")
        else:
            by_split[image.split].append(ImagePair(image.path, found[0]))
    if lonely:
        raise InputError(
            f"No mask was found for {listed(lonely, 5)}. A mask has its image's file "
            f"stem, with or without a suffix such as _mask; one that exists is {masks[0].path}."
        )
    return by_split


def _nothing_found(root: Path, role: str) -> str:
    if layout.find_files(root, layout.VIDEO_SUFFIXES):
        return f"data.root={root} holds videos and no {role}. Add task=video."
    folders = sorted(path.name for path in root.iterdir() if path.is_dir())
    readable = _SUFFIXES if role == "masks" else layout.IMAGE_SUFFIXES
    usual = MASK_FOLDERS if role == "masks" else IMAGE_FOLDERS
    inside = [path for path in layout.find_files(root) if set(_words(path)) & set(usual)]
    if others := sorted({path.suffix.lower() for path in inside} - {"", *readable}):
        return (
            f"The {role} in data.root={root} are {listed(others, 5)} files, which cannot be read "
            f"as {role}. Convert them to PNG or TIFF."
        )
    return (
        f"No {role} were found in data.root={root} (its folders: {', '.join(folders) or 'none'}). "
        "It needs folders such as images and masks; name others with data.images and data.masks. "
        "For videos kept as folders of frames, add task=video."
    )
