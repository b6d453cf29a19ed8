import sys
from types import SimpleNamespace

import pytest

from clipft.errors import DataError
from data.kit import captions, picture, samples, tar_bytes, write, write_files

JPEG = picture()
FRENCH = "un garçon mange une crème brûlée à côté d'une fenêtre"
RUSSIAN = "собака бежит по зелёной траве в парке, и рядом играют дети"
LEGACY = {
    "cp1252": FRENCH,
    "mac_roman": FRENCH,
    "cp1251": RUSSIAN,
    "shift_jis": "赤いバスが道路を走っています",
    "gbk": "一辆红色的公共汽车停在路边",
    "euc-kr": "빨간 버스가 도로를 달리고 있다",
}


@pytest.fixture(params=["table", "json lines", "folder", "shard"])
def read(request, tmp_path, load):
    """Saves one caption in a source of each form, and gives it back with the source's notes."""

    def read(caption, encoding, /, **keys):
        members = [("a.jpg", JPEG), ("a.txt", caption.encode(encoding))]
        write_files(tmp_path, members)
        content = {
            "table": f"image\tcaption\na.jpg\t{caption}\n".encode(encoding),
            "json lines": f'{{"image": "a.jpg", "caption": "{caption}"}}\n'.encode(encoding),
            "shard": tar_bytes(members),
        }.get(request.param)
        dataset = load(write(tmp_path / "source", content) if content else tmp_path, **keys)
        (sample,) = samples(dataset)
        return sample.captions[0], " ".join(dataset.notes)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_unicode_is_read_without_a_guess_whatever_data_encoding_says(read, encoding):
    assert read("café 猫", encoding) == read("café 猫", encoding, encoding="cp1251") == ("café 猫", "")


@pytest.mark.parametrize("encoding", LEGACY)
def test_another_encoding_is_guessed_and_the_guess_is_shown(read, encoding):
    caption, notes = read(LEGACY[encoding], encoding)
    assert caption == LEGACY[encoding]
    assert "a guess" in notes and caption[:10] in notes and notes.count("data.encoding") == 1


def test_text_too_short_to_guess_names_the_key_that_settles_it(read):
    assert "data.encoding" in read("a café, at night", "mac_roman")[1]
    assert read("a café, at night", "mac_roman", encoding="mac_roman") == ("a café, at night", "")
    with pytest.raises(DataError, match=r"data\.encoding=roman is not an encoding"):
        read("café", "mac_roman", encoding="roman")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_the_first_foreign_letter_may_be_far_down(tmp_path, load, encoding):
    table = "image\tcaption\n" + f"a.jpg\t{'a dog ' * 100}\n" * 500 + f"b.jpg\t{RUSSIAN}\n"
    write_files(tmp_path, [("a.jpg", JPEG), ("b.jpg", JPEG), ("t.tsv", table.encode(encoding))])
    assert captions(load(tmp_path / "t.tsv"))["b.jpg"] == [RUSSIAN]


def test_utf8_lines_stay_utf8_beside_lines_of_another_encoding(tmp_path, load):
    table = "a.jpg\t猫 café\n".encode() + f"b.jpg\t{FRENCH}\n".encode("cp1252")
    write_files(tmp_path, [("a.jpg", JPEG), ("b.jpg", JPEG), ("t.tsv", table)])
    assert captions(load(tmp_path / "t.tsv")) == {"a.jpg": ["猫 café"], "b.jpg": [FRENCH]}


def test_a_folder_gets_one_note_for_each_encoding(tmp_path, load):
    for name, encoding in {"a": "cp1252", "b": "cp1251", "c": "cp1252"}.items():
        write_files(tmp_path, [(f"{name}.jpg", JPEG), (f"{name}.txt", LEGACY[encoding].encode(encoding))])
    western, cyrillic = load(tmp_path).notes
    assert "cp1252" in western and "cp1251" in cyrillic


def test_utf16_that_its_first_bytes_do_not_reveal_is_refused(tmp_path, load):
    write_files(tmp_path, [("a.jpg", JPEG), ("a.txt", "“a dog”".encode("utf-16-le"))])
    with pytest.raises(DataError, match="UTF-16"):
        load(tmp_path)


def test_a_guess_about_class_names_is_printed(tmp_path, load, capsys):
    names = write(tmp_path / "names.txt", f"{FRENCH}\nun chat\n".encode("cp1252"))
    write_files(tmp_path, [("a.jpg", JPEG), ("t.csv", "image,label\na.jpg,0\n")])
    assert samples(load(tmp_path / "t.csv", class_names=(str(names),)))[0].label == FRENCH
    assert "data.encoding" in capsys.readouterr().err


def test_colabs_chardet_is_asked_in_its_own_way_and_a_guess_that_cannot_be_stops(read, monkeypatch):
    def detect(data, should_rename_legacy=False):
        return {"encoding": "Windows-1252" if should_rename_legacy else "ISO-8859-1"}

    monkeypatch.setitem(sys.modules, "chardet", SimpleNamespace(__version__="5.2.0", detect=detect))
    assert read("a café for 2 €", "cp1252")[0] == "a café for 2 €"
    with pytest.raises(DataError, match=r"not known\. Name it with data\.encoding"):
        read(LEGACY["shift_jis"], "shift_jis")
