import re
import runpy
from pathlib import Path

import pytest

from clipft.config.compose import GROUPS, KEY_TYPES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = "|".join({key.partition(".")[0] for key in KEY_TYPES if "." in key})


def test_the_config_reference_matches_the_schema_and_the_groups():
    written = (ROOT / "docs/config.md").read_text("utf-8")
    assert written == runpy.run_path(str(ROOT / "scripts/config_reference.py"))["page"]()
    for group in GROUPS:
        (listed,) = re.findall(rf"^\| `{group}` \| (.*) \|$", written, re.MULTILINE)
        assert set(re.findall(r"`(.*?)`", listed)) == {
            path.stem for path in ROOT.glob(f"conf/{group}/*.yaml")
        }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_keys_and_links_on_a_page_exist(page):
    text = page.read_text("utf-8")
    assert set(re.findall(rf"(?<![\w./-])((?:{SECTIONS})\.\w+)=", text)) <= set(KEY_TYPES)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
