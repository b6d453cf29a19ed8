"""The manual is the public interface: its commands parse and run, and its links lead somewhere."""

import importlib
import re
import shlex
from pathlib import Path

import huggingface_hub.constants
import pytest
from PIL import Image

import config_reference
from clipft.cli import COMMANDS, parser_of
from clipft.commands.call import Call
from clipft.config.compose import GROUPS, KEY_TYPES
from support import ON_CPU, cli

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SECTIONS = "|".join({key.partition(".")[0] for key in KEY_TYPES if "." in key})
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
SHORTENED = {
    "train": ("train.steps=2", "train.batch_size=8"),
    "resume": ("train.steps=3",),
    "inspect": ("limit=8",),
}


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(page.read_text("utf-8")) if language in languages]


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def commands_in(lines):
    """The words after `clipft`, which may follow a launcher such as srun."""
    split = (shlex.split(line, comments=True) for line in lines if "clipft " in line)
    return [words[words.index("clipft") + 1 :] for words in split if "clipft" in words]


def typed_commands(page):
    return commands_in("\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines())


def quoted_commands(page):
    """Those in a sentence or in a command's output."""
    printed = re.findall(rf"clipft (?:{'|'.join(COMMANDS)}) .*", "\n".join(blocks(page, "text", "")))
    return commands_in([*re.findall(r"`([^`]+)`", prose(page)), *printed])


def offline_commands(page):
    """Those that need no download, and no run that the page did not train. `doctor` has its own tests."""
    runs, found = set(), []
    for name, *words in typed_commands(page):
        values = dict(word.partition("=")[::2] for word in words)
        if "model" in values or name in ("train", "fit", "plan", "inspect"):
            can_run = values.get("model") in ("tiny", "custom")
        else:
            can_run = name == "pack" or values.get("ckpt", "latest") in runs
        if can_run and name not in ("doctor", "compare") and "push" not in values and "://" not in str(words):
            found.append([name, *words])
            if name == "train":
                runs |= {"latest", values.get("run.dir")}
    return found


def write_files_of(page):
    """A block whose first line is `# NAME` is that file."""
    for text in blocks(page, "python", "yaml"):
        if named := re.match(r"# ([\w/]+\.(?:py|yaml))\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)


def write_users_files():
    Path("photos").mkdir()
    colours = ("red", "green", "blue", "yellow")
    for colour in colours:
        Image.new("RGB", (40, 30), colour).save(f"photos/{colour}.jpg")
    for table in ("captions.csv", "everyday.csv"):
        Path(table).write_text("image,caption\n" + "".join(f"photos/{c}.jpg,a {c} wall\n" for c in colours))
    Path("queries.txt").write_text("a red wall\n")


def parse(name, *words):
    command = importlib.import_module(f"clipft.commands.{name}")
    schema = getattr(command, "Arguments", None)
    if any("…" in word for word in words):  # a fragment, whose names must still exist
        own = Call(None, schema, None).own_keys
        assert {word.partition("=")[0] for word in words if "=" in word} <= {*own, *KEY_TYPES, *GROUPS}
    elif name == "train":
        assert cli(name, *words, "--cfg", "job") == 0, words
    else:
        call = Call(parser_of(name, command).parse_intermixed_args(words), schema, None)
        if schema:
            call.arguments(schema)
        if not hasattr(command, "WORDS"):
            call.overrides().compose()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def test_the_generated_pages_are_current():
    for page, text in config_reference.pages().items():
        assert page.read_text("utf-8") == text, "Run scripts/config_reference.py."


def test_the_config_page_lists_every_choice_of_a_group():
    written = (ROOT / "docs/config.md").read_text("utf-8")
    for group in GROUPS:
        (listed,) = re.findall(rf"^\| `{group}` \| (.*) \|$", written, re.MULTILINE)
        assert set(re.findall(r"`(.*?)`", listed)) == {
            path.stem for path in ROOT.glob(f"conf/{group}/*.yaml")
        }


@each_of(PAGES)
def test_every_command_parses_and_every_key_exists(page):
    write_files_of(page)
    Path("epoch_3.pt").touch()
    for name, *words in typed_commands(page):
        parse(name, *words)
    for name, *words in quoted_commands(page):
        assert name in COMMANDS
        if words:
            parse(name, *words)
    if page.name != "CHANGELOG.md":  # which also names the keys that have gone
        keys = re.findall(rf"(?<![\w./-])((?:{SECTIONS})\.\w+)=", page.read_text("utf-8"))
        assert set(keys) <= set(KEY_TYPES)


@each_of([page for page in PAGES if offline_commands(page)])
def test_the_commands_that_need_no_download_run_in_order(page, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    write_files_of(page)
    write_users_files()
    for name, *words in offline_commands(page):
        assert cli(name, *words, *SHORTENED.get(name, ()), *ON_CPU) == 0, [name, *words]


def test_the_main_commands_are_among_those_that_run():
    names = {name for page in PAGES for name, *_ in offline_commands(page)}
    assert names >= {"train", "resume", "plan", "pack", "inspect", "eval", "export", "embed"}


@each_of(PAGES)
def test_every_link_and_anchor_resolves(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(([^)#]+)", prose(ROOT / "README.md"))
    assert set(PAGES) - {ROOT / link for link in linked} == {ROOT / "README.md"}
