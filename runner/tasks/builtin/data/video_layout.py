"""Finding a folder's videos, with the class and the split of each."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runner.analysis.errors import InputError, listed
from runner.tasks.builtin.data import layout
from runner.tasks.builtin.data.image_pairs import IMAGE_FOLDERS, MASK_FOLDERS
from runner.tasks.builtin.settings import FolderData

_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(layout.SPLITS)})(set|data)?(?![a-z])", re.I)


@dataclass(frozen=True)
class VideoItem:
    path: Path
    """A video file, or a folder of frames."""
    files: tuple[Path, ...]
    folders: tuple[str, ...]
    """Those above it. Once it is placed, the first is its class."""
    split: str = ""

    @property
    def label(self) -> str:
        return self.folders[0]


def find_videos(data: FolderData) -> layout.Listing[VideoItem]:
    root = Path(data.root)
    files = layout.find_files(root)
    found = _with_classes(_with_splits(_with_plain_splits(_videos(root, files))))
    if not found:
        raise InputError(_nothing_found(root, files))
    by_split = defaultdict(list)
    for video in found:
        by_split[video.split].append(video)
    train, test, origin = layout.choose_split(by_split, root)
    classes = list(dict.fromkeys(video.label for video in train))
    notes = list(_notes(root, files, found, train + test))
    if len(classes) < 2:
        lone = f"data.root={root} needs a folder of videos for each of two or more classes"
        raise InputError(" ".join([f"{lone}, but has only {classes[0]}.", *notes]))
    if not test:
        groups = ([video for video in train if video.label == name] for name in classes)
        parts = [layout.hold_out_last(group, data.test_fraction) for group in groups]
        train, test = ([video for part in parts for video in part[side]] for side in (0, 1))
        origin = "the last of each class by name"
    if not test:
        raise InputError(f"data.root={root} has one video in each class; at least two are needed.")
    test = [_spelt_as(classes, video) for video in test]
    if unseen := {video.label: video.path for video in test if video.label not in classes}:
        raise InputError(
            f"The held-out classes {', '.join(unseen)} have no training videos, so "
            f"{next(iter(unseen.values()))} could never be right. Add some, or move the class out."
        )
    scored = {video.label for video in test}
    if unscored := [name for name in classes if name not in scored]:
        notes.append(f"Not scored, having no held-out video: {listed(unscored, 12)}.")
    return layout.Listing(train, test, origin, notes)


def _videos(root: Path, files: Sequence[Path]) -> list[VideoItem]:
    """GIFs and frames count where they are not previews or copies of video files."""
    films = [path for path in files if path.suffix.lower() in layout.VIDEO_SUFFIXES]
    folders, depths = {path.parent for path in films}, {len(path.parts) for path in films}
    copied = {(path.parent.name, path.stem) for path in films}
    folder_names = {folder.name for folder in folders}

    def stands_alone(path: Path, stem: str) -> bool:
        fits = len(path.parts) in depths and path.name not in folder_names
        return not films or (fits and (path.parent.name, stem) not in copied)

    found, frames = {path: [path] for path in films}, defaultdict(list)
    for path in files:
        if path.suffix.lower() == ".gif":
            if stands_alone(path, path.stem):
                found[path] = [path]
        elif path.suffix.lower() in layout.IMAGE_SUFFIXES and re.search("[0-9]", path.stem):
            frames[path.parent].append(path)
    for folder, inside in frames.items():
        if len(folder.parts) < 2 or folders & {folder, folder.parent}:
            continue
        if folder.name.lower() in MASK_FOLDERS or folder.parent.name.lower() in MASK_FOLDERS:
            continue
        if stands_alone(folder, folder.name):
            found[folder] = _one_sequence(root, inside)
    return [
        VideoItem(
            root / path,
            tuple(root / file for file in found[path]),
            tuple(map(layout.composed, path.parent.parts)),
        )
        for path in sorted(found, key=layout.natural_order)
        if path.name.lower() not in IMAGE_FOLDERS
    ]


def _one_sequence(root: Path, frames: list[Path]) -> list[Path]:
    kinds = {re.sub("[0-9]+", "#", path.name.lower()): path for path in reversed(frames)}
    if len(kinds) > 1:
        one, other, *_ = kinds.values()
        raise InputError(
            f"{root / one.parent} mixes frames such as {one.name} and {other.name}. Give each "
            "video its own folder of numbered frames, or for images use task=unet."
        )
    return frames


def _with_plain_splits(videos: list[VideoItem]) -> list[VideoItem]:
    """Folders such as training_set and test_set are splits, if they hold other folders."""
    for depth in range(min((len(video.folders) for video in videos), default=0) - 1):
        found = {name: _SPLIT_WORD.search(name) for name in {v.folders[depth] for v in videos}}
        plain = {name: word[1].lower() for name, word in found.items() if word}
        if len(set(plain.values())) == len(found) > 1:
            return [
                replace(v, folders=(*f[:depth], plain[f[depth]], *f[depth + 1 :]))
                for v, f in ((video, video.folders) for video in videos)
            ]
    return videos


def _with_splits(videos: list[VideoItem]) -> list[VideoItem]:
    """A folder named train or test may also be a class, as it is beside bus and car."""
    depths = range(max((len(video.folders) for video in videos), default=0))
    depth = max(depths, key=lambda depth: _split_evidence(videos, depth), default=0)
    if not _split_evidence(videos, depth):
        return videos

    def placed(video: VideoItem) -> VideoItem:
        above, below = video.folders[:depth], video.folders[depth:]
        if below and below[0].lower() in layout.SPLITS:
            return replace(video, folders=above + below[1:], split=below[0].lower())
        return video

    return [placed(video) for video in videos]


def _split_evidence(videos: Sequence[VideoItem], depth: int) -> int:
    """0 if the folders at this depth are classes, and otherwise more the surer they are splits."""
    reaching = [video.folders for video in videos if len(video.folders) > depth]
    names = {folders[depth].lower() for folders in reaching}
    splits = names & set(layout.SPLITS)
    if names == splits:
        return 3 if names else 0
    inside = {f[:depth] + f[depth + 1 :] for f in reaching if f[depth].lower() in splits}
    if len(inside) < 2:  # no other folder is left to name the classes
        return 0
    if splits & set(layout.TRAIN) and splits & set(layout.HELD_OUT):
        return 2
    return int(len(names - splits) < 2 or len(set(map(len, reaching))) > 1)


def _with_classes(videos: list[VideoItem]) -> list[VideoItem]:
    """The class is the first folder that tells videos apart, below any that wraps them all."""
    # Videos outside the split folders say nothing about the classes within them.
    judged = [video for video in videos if video.split] or videos
    depths = range(max((len(video.folders) for video in judged), default=0))
    levels = ({v.folders[d] for v in judged if len(v.folders) > d} for d in depths)
    depth = next((d for d, names in enumerate(levels) if len(names) > 1), 0)
    return [replace(v, folders=v.folders[depth:]) for v in videos if len(v.folders) > depth]


def _spelt_as(classes: Sequence[str], video: VideoItem) -> VideoItem:
    """test/Walk is train/walk."""
    alike = [name for name in classes if name.casefold() == video.label.casefold()]
    return replace(video, folders=(alike[0], *video.folders[1:])) if len(alike) == 1 else video


def _notes(
    root: Path, files: Sequence[Path], videos: Sequence[VideoItem], chosen: Sequence[VideoItem]
) -> Iterator[str]:
    classes, splits = {v.label.casefold() for v in chosen}, {v.split for v in chosen}
    left = [v for v in videos if v.split not in splits and v.label.casefold() not in classes]
    if folders := dict.fromkeys(str(video.path.parent.relative_to(root)) for video in left):
        names = listed(list(folders), 12)
        yield f"Not used, being in neither the training nor the scored split: {names}."
    used = {file for video in videos for file in video.files}
    unused = [path for path in files if root / path not in used]
    if outside := [str(path) for path in unused if path.suffix.lower() in layout.VIDEO_SUFFIXES]:
        yield f"Not used, being in no class's folder: {listed(outside, 5)}."
    known = (*layout.VIDEO_SUFFIXES, *layout.PAPERWORK_SUFFIXES)
    if others := [str(path) for path in unused if path.suffix.lower() not in known]:
        yield f"Not read as videos: {listed(others, 5)}."
    filled = {folder for video in videos for folder in video.path.parents}
    beside = {video.path.parents[len(video.folders)] for video in videos}
    empty = [
        str(path.relative_to(root))
        for parent in sorted(beside)
        for path in sorted(parent.iterdir())
        if path.is_dir() and path not in filled and not layout.is_hidden(path.name)
    ]
    if empty:
        yield f"These folders have no videos, and are not classes: {listed(empty, 12)}."
    if nested := dict.fromkeys("/".join(v.folders[:2]) for v in chosen if len(v.folders) > 1):
        yield f"Folders within a class count as that class: {listed(list(nested), 3)}."


def _nothing_found(root: Path, files: Sequence[Path]) -> str:
    suffixes = sorted({path.suffix.lower() for path in files} - {"", *layout.PAPERWORK_SUFFIXES})
    problem = (
        f"data.root={root} has no videos in folders named for their class, such as walk/1.mp4 or "
        "walk/clip1/001.jpg."
    )
    if set(suffixes) & set(layout.IMAGE_SUFFIXES):
        return f"{problem} It holds images: for segmentation use task=unet."
    if suffixes and not set(suffixes) & set(layout.VIDEO_SUFFIXES):
        return f"{problem} Convert its {listed(suffixes, 5)} files to .mp4."
    return problem
