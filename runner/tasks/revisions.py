"""A git revision as a folder to run in. The user's repository is only ever read."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.analysis.errors import InputError
from runner.cache.fingerprints import file_fingerprint
from runner.tasks.untracked_files import MOST_IN_A_FOLDER, Untracked, entries_of

_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".json", ".gin")
_WITHOUT_LFS = (
    "-c", "filter.lfs.process=", "-c", "filter.lfs.smudge=", "-c", "filter.lfs.required=false"
)  # fmt: skip


def repository_root() -> Path:
    return Path(os.path.realpath(_git(Path.cwd(), "rev-parse", "--show-toplevel").rstrip("\n")))


def commit_of(revision: str) -> str:
    root = repository_root()
    try:
        return _git(
            root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
        ).strip()
    except InputError:
        branches = _git(root, "branch", "--format=%(refname:short)").split()
        raise InputError(
            f"--against {revision}: there is no such revision in {root}. Its branches are: "
            f"{', '.join(branches[:20]) or 'none'}."
        ) from None


def changed_files(commit: str, root: Path) -> list[str]:
    """Where the working tree differs from the commit, with new code that is not yet added."""
    with tempfile.TemporaryDirectory() as folder:
        index = Path(folder, "index")  # a copy, since diff refreshes it
        with suppress(FileNotFoundError):
            shutil.copy2(_git_path(root, "index"), index)
        options = "--name-only", "--no-renames", "--ignore-submodules=none", "-z"
        # Git LFS would store each edited file that it is asked about.
        edited = _git(
            root, "-c", f"lfs.storage={folder}", "diff", *options, commit, "--", index=index
        )
    new = [name for name in _others(root, "--exclude-standard") if name.endswith(".py")]
    found = {*_names(edited), *new}
    for name, inner in _submodules(root, commit):
        if name in found and (root / name / ".git").exists():
            found.remove(name)
            found |= {f"{name}/{path}" for path in changed_files(inner, root / name)}
    return sorted(found)


def untracked_settings(root: Path) -> list[str]:
    return [name for name in _others(root, "--exclude-standard") if name.endswith(_SETTINGS)]


def check_out(commit: str | None, root: Path, into: Path, data: Untracked) -> Path:
    """The commit's files, with the data that git does not track. Returns their folder.

    Without a commit they are the files as they are, and `root` need be no repository.
    The folders above it have links to the repository's neighbours, so that ../data is there.
    """
    checkout = into / root.relative_to(root.anchor)
    checkout.mkdir(parents=True)
    for real, copy in zip(root.parents, checkout.parents, strict=False):
        for entry in entries_of(real)[:MOST_IN_A_FOLDER]:
            if not os.path.lexists(copy / entry.name):
                (copy / entry.name).symlink_to(entry)
    if commit:
        _write_files(commit, root, checkout, data)
    else:
        data.add((p for p in entries_of(root) if p.name != ".git"), root, checkout, ignored=True)
        if (root / ".git").exists():
            data.add_file(root / ".git", checkout / ".git")
    data.bring(root, checkout)
    return checkout


def _write_files(commit: str, root: Path, checkout: Path, data: Untracked) -> None:
    with tempfile.TemporaryDirectory() as folder:
        index = Path(folder, "index")
        _git(root, "read-tree", commit, index=index)
        _git(root, *_WITHOUT_LFS, "checkout-index", "--all", f"--prefix={checkout}/", index=index)
    for name, inner in _submodules(root, commit):
        if (root / name / ".git").exists():
            _write_files(inner, root / name, checkout / name, data)
        elif not _git(root, "ls-files", "--stage", "--", name).startswith(f"160000 {inner}"):
            raise InputError(
                f"--against: that revision has the submodule {name}, and the working tree has no "
                "checkout of it to take its files from. Clone it there, and try again."
            )
    # Scripts ask git for their commit, or find their root by it. Objects are borrowed, not copied.
    objects = _git_path(root, "objects")
    _git(checkout, "init", "--quiet", "--template=")
    (checkout / ".git/objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")
    (checkout / ".git/HEAD").write_text(f"{commit}\n")
    _git(checkout, "read-tree", commit)
    for name in _names(_git(checkout, "ls-files", "-z", "--", ":(attr:filter=lfs)")):
        if content := _large_file(checkout / name, root / name, objects.parent, commit):
            (checkout / name).unlink()
            data.add_file(content, checkout / name)
    for ignored in (True, False):
        options = "--exclude-standard", "--directory", *["--ignored"] * ignored
        data.add([root / name for name in _others(root, *options)], root, checkout, ignored=ignored)


def _large_file(pointer: Path, own: Path, git_folder: Path, commit: str) -> Path | None:
    """Where this machine has what a Git LFS pointer stands for. None if both arms lack it."""
    with pointer.open("rb") as file:
        text = file.read(1024)
    if not (found := re.search(rb"^oid sha256:(\w{64})\nsize (\d+)$", text, re.M)):
        return None
    name, size = found[1].decode(), int(found[2])
    if (stored := git_folder / "lfs/objects" / name[:2] / name[2:4] / name).is_file():
        return stored
    if own.is_file() and own.stat().st_size == len(text) and own.read_bytes() == text:
        return None
    if own.is_file() and own.stat().st_size == size and name.startswith(str(file_fingerprint(own))):
        return own
    raise InputError(
        f"--against: that revision's {own.name} is in Git LFS, and is not on this machine. "
        f"Download it first: git lfs fetch origin {commit[:12]}"
    )


def _submodules(root: Path, commit: str) -> Iterator[tuple[str, str]]:
    for line in _names(_git(root, "ls-tree", "-r", "-z", commit)):
        details, _, name = line.partition("\t")
        if details.startswith("160000"):
            yield name, details.split()[2]


def _git_path(root: Path, name: str) -> Path:
    return root / _git(root, "rev-parse", "--git-path", name).rstrip("\n")


def _others(root: Path, *options: str) -> list[str]:
    return _names(_git(root, "ls-files", "--others", "-z", *options))


def _names(output: str) -> list[str]:
    return output.split("\0")[:-1]


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    environment = {n: v for n, v in os.environ.items() if n not in ("GIT_DIR", "GIT_INDEX_FILE")}
    # With no protocol allowed, a partial clone cannot download what it lacks.
    environment |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": ""} | (
        {"GIT_INDEX_FILE": str(index)} if index else {}
    )
    settings = ("core.splitIndex=false", "core.sparseCheckout=false", "core.fsmonitor=false")
    options = [word for setting in settings for word in ("-c", setting)]
    try:
        ended = subprocess.run(
            ["git", *options, *arguments], cwd=folder, env=environment, capture_output=True
        )
    except FileNotFoundError:
        raise InputError("--against needs git, which is not installed.") from None
    if ended.returncode:
        raise InputError(f"--against: git says: {os.fsdecode(ended.stderr).strip()}")
    return os.fsdecode(ended.stdout)
