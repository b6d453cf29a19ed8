"""The page of `audit` and `classify` in a real browser, from the first click to the next `fit`."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import clipft
from clipft.data.datasets import open_datasets
from clipft.data.stream.census import refuse_idle_keys
from support import ON_CPU, class_folders, cli

ODD, NEW = '=1+1, "it\'s" <b>ü', "@</script> 新; a|b"
FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    if not (
        path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    ):
        pytest.skip("no Chromium is on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser):
    """A phone with a keyboard. A script's error, or a request for anything but the page, fails the test."""
    with browser.new_context(viewport={"width": 375, "height": 667}, has_touch=True) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.endswith(".html") or faults.append(request.url))
        yield page
    assert not faults


@pytest.fixture
def photos():
    class_folders("my 'photos', ü", 8)
    Path("my 'photos', ü/blue").rename(f"my 'photos', ü/{ODD}")
    return Path("my 'photos', ü").absolute()


def saved(page):
    """The overrides of the page's command, once the download is where the user says."""
    with page.expect_download() as download:
        page.get_by_role("button", name="Save").tap()
    download.value.save_as(f"down loads, (1)/{download.value.suggested_filename}")
    page.get_by_label("The folder that holds this file").fill(f"{Path.cwd()}/down loads, (1)/")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    program, name, *words = shlex.split(page.locator("#command").inner_text())
    assert (program, name, words[0]) == ("clipft", "fit", "model=tiny")
    return words


def labels_read(words):
    config = clipft.load_config(*words)
    train = open_datasets(config.data, config.cache, 0).train
    refuse_idle_keys(config.data, train)
    return {each.name: list(each.labels) for each in map(train.sample, train.in_order())}


def test_an_audit_is_reviewed_and_its_corrections_are_taken_as_they_are(page, photos):
    shutil.move(photos / "green/0.png", wrong := photos / "deep_red/=<i>.png")
    shutil.move(photos / "deep_red/1.png", other := photos / "green/red.png")
    shutil.copy(photos / "green/2.png", copy := photos / "green/copy.png")
    clipft.audit("model=tiny", "data=folder", f"data.train={photos}", *ON_CPU, out="audit")
    page.goto(Path("audit/index.html").absolute().as_uri())

    def card(path):
        return page.locator("figure", has_text=f"{photos.name}/{path.parent.name}/{path.name}")

    card(wrong).get_by_role("button", name="Drop").click()
    page.keyboard.press("u")
    assert page.locator("#progress").inner_text().startswith("0 of")
    page.keyboard.press("a")
    card(other).get_by_title("Look closer").tap()
    assert page.locator("#nearest small").all_inner_texts() == ["deep_red"] * 3
    page.keyboard.press("c")
    page.keyboard.type(f"{NEW}\n")
    page.keyboard.press("Escape")
    page.get_by_label("Kind").select_option("copy")
    page.get_by_role("button", name="Accept the other 1").tap()
    page.reload()
    assert card(other).locator("output").text_content() == f"✓ {NEW}"

    before, words = labels_read(["data=folder", f"data.train={photos}"]), saved(page)
    del before[str(copy)]
    assert labels_read(words) == before | {str(wrong): ["green"], str(other): [NEW]}
    assert "'@</script>" in next(Path().glob("down*/*.csv")).read_text("utf-8")  # no formula in a spreadsheet

    # A run keeps the new class, and a second audit's file overrules the first's.
    assert cli("train", *words, *ON_CPU, "train.steps=1", "run.dir=run") == 0
    shutil.copy(wrong, photos / "green/again.png")
    clipft.audit(*words[:-1], "data.corrections=run/applied-corrections.csv", *ON_CPU, out="second")
    page.goto(Path("second/index.html").absolute().as_uri())
    assert page.locator("#progress").inner_text().startswith("0 of")
    page.locator("figure", has_text="again.png").first.get_by_role("button", name="Keep").click()
    page.locator("figure", has_text="red.png").first.get_by_role("button", name="Drop").dispatch_event(
        "click"
    )
    after = labels_read(saved(page))
    assert str(other) not in after and after[str(wrong)] == ["green"]


def test_new_pictures_are_picked_and_labelled_and_fit_trains_on_them(page, photos, capsys):
    class_folders("new", 3, "jpg")
    Image.new("RGB", (32, 32), "white").save("new/=<img src=x>, ü.png")
    shutil.copy(photos / "green/0.png", "new/known.png")
    data = ("model=tiny", "data=folder", f"data.train={photos}", "data.label_key=folder", *ON_CPU)
    assert cli("train", *data, "train.batch_size=12", "train.steps=10", "optim.lr=1e-3", "run.dir=run") == 0
    assert cli("classify", "ckpt=run", "images=new", "pick=20", "out=next.html", *ON_CPU) == 0
    page.goto(Path("next.html").absolute().as_uri())
    assert page.locator("figure").count() == 10

    for words, keys in (("blue/0", "a"), ("green/0", "\n1"), ("green/1", "d"), ("<img", f"c{NEW}\n")):
        page.get_by_role("searchbox").fill(words)
        page.locator("figure:visible .thumbnail").focus()
        page.keyboard.type(keys)
        page.keyboard.press("Escape")
    words, new = saved(page), Path("new").absolute()
    found = {
        name.removeprefix(f"{new}/"): own for name, own in labels_read(words).items() if f"{new}/" in name
    }
    assert found == {"blue/0.jpg": [ODD], "green/0.jpg": [ODD], "=<img src=x>, ü.png": [NEW]}

    assert cli("fit", *words, *ON_CPU, "train.steps=2", "fit.max_time=9m", "run.dir=second") == 0
    assert clipft.load("second", *ON_CPU).classes == sorted([ODD, NEW, "deep_red", "green"])
    capsys.readouterr()
    assert cli("classify", "ckpt=second", "images=new", "pick=20", "--json", *ON_CPU) == 0
    left = {each["image"] for each in json.loads(capsys.readouterr().out)}
    assert len(left) == 6 and not left & {"new/green/1.jpg", "new/blue/0.jpg", "new/known.png"}
    assert cli("classify", "ckpt=second", "images=new", "out=again.html", *ON_CPU) == 0
    page.goto(Path("again.html").absolute().as_uri())
    assert "fit.max_time=9m" in shlex.split(page.locator("#command").text_content())
