"""The docs' `sh` and `python` blocks run, at a tiny size, and their links lead somewhere."""

import re
import shlex
import shutil

import pytest

from tests.project import EXPORTERS, QUICK, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(language):
    texts = (page.read_text() for page in PAGES if page != TUTORIAL)
    return [b for text in texts for b in re.findall(rf"```{language}\n(.*?)```", text, re.S)]


COMMANDS = sorted(
    {
        re.sub(r"^(seedtrial|python -m runner) | +#.*", "", line)
        for block in blocks("sh")
        for line in block.splitlines()
        if re.match(r"(seedtrial|python -m runner) (?!ui)", line)
    }
)


@pytest.mark.slow
@pytest.mark.extras("plots", "mlflow")
@pytest.mark.parametrize("command", COMMANDS)
def test_commands(project, command):
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(ROOT / "examples/own_script", ".", dirs_exist_ok=True)
    if "eval.py" in command:
        shutil.copytree(ROOT / "examples/trained_model", ".", dirs_exist_ok=True)
        project.python("train.py")
    words = shlex.split(re.sub(r"range\(\d+\)", "range(2)", command))
    built_in = "variant=" in command and " -- " not in command
    words += QUICK if built_in else ()
    # Two seeds meet no requirement.
    checks = "require=" in command or (words[0] == "ops" and "--target" in command)
    if words[0] in ("blame", "compare", "diff", "evaluate", "list", "ops", "port"):
        ended = project.run(*words)
        assert ended.status == checks and ended.out, ended.err
    else:
        assert ": inconclusive" in project.trial(*words, status=checks).out


def without_figures(text):
    """Another CPU rounds differently."""
    return re.sub(r"[-+]?\d*\.\d+", "#", " ".join(text.split()))


@pytest.mark.slow
@pytest.mark.extras("diff")
@pytest.mark.preload(*EXPORTERS)
def test_the_tutorial_prints_what_it_shows(project, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    steps = re.findall(r"```sh\n(.*?)```\s*(?:```text\n(.*?)```)?", TUTORIAL.read_text(), re.S)
    assert sum(bool(shown) for _, shown in steps) == 6
    for commands, shown in steps:
        for program, *words in (shlex.split(line, comments=True) for line in commands.splitlines()):
            if program == "cd":
                monkeypatch.chdir(*words)
            elif program == "python":
                project.python(*words)
            elif program == "seedtrial":
                ended = project.run(*words)
                assert ended.status == 0, ended.out + ended.err
        for sentence in filter(None, re.split(r"(?<=\.)\s+", shown)):
            assert without_figures(sentence) in without_figures(ended.out)


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code):
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]
