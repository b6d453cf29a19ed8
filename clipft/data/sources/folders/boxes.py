"""A detector's file of boxes for one picture: YOLO's or KITTI's lines, Pascal VOC's XML, LabelMe's JSON."""

import json
import os
import re
from collections.abc import Iterable
from xml.etree import ElementTree

from clipft.data.sample import reading
from clipft.data.sources.cells import texts_in
from clipft.data.sources.choice import Reading, choose
from clipft.data.sources.encoding import decode_text
from clipft.data.sources.labels import names_in
from clipft.data.sources.listing import entries
from clipft.data.sources.storage import archives
from clipft.util.units import MIB

# A class's number comes before shares of the picture. Before pixels, a number could be a corner.
_SHARE = r"-?(?:[01]?[.,]\d+|[01]|\d(?:\.\d+)?[eE][-+]\d+)"
_NUMBERED = re.compile(rf"(\d+)(?:\.0*)?(?: {_SHARE}){{4}}(?: .*)?")
_NAMED = re.compile(r"([^\W\d].*?)(?: -?[\d.]+){4,}")
CLASS_LIST = re.compile(r"(?i).*\.(ya?ml|names|labels)|(class(es|_?names)|labels?)\.txt")
_LARGEST = 64 * MIB  # LabelMe's files hold the picture too


def files_at(root: str, place: str | None) -> dict[str, str]:
    """By `stem_of`, for a place like `labels/train/*.txt`."""
    folder, _, suffix = os.path.normpath(os.path.join(root, place or "")).rpartition("/*")
    paths = entries(folder, False, lambda name: name.lower().endswith(suffix)) if place else []
    return {stem_of(path): path for path in paths if archives.is_file(path)}


def stem_of(path: str) -> str:
    """Letter case does not count, as on Windows and macOS."""
    return os.path.splitext(os.path.basename(path))[0].lower()


def classes_in(path: str, encoding: str | None = None) -> list[str] | None:
    """The class of each box, once. None if the file holds something else."""
    with reading(path), archives.open_file(path) as file:
        text, suffix = decode_text(file.read(_LARGEST), encoding, []).strip(), path[-4:].lower()
    try:
        if suffix == "json":
            names = [shape["label"] for shape in json.loads(text)["shapes"]]
        elif suffix == ".xml":
            root = ElementTree.fromstring(text)
            names = [box.findtext("name") for box in root.findall("object")]
            names += [] if root.tag == "annotation" else [None]
        else:
            lines = texts_in((re.sub("[,;]", " ", text) if "." in text else text).splitlines())
            names = [each and each[1] for each in map(_NUMBERED.fullmatch, lines)]
            names = names if any(names) else [each and each[1] for each in map(_NAMED.fullmatch, lines)]
    except (ValueError, TypeError, KeyError, RecursionError, ElementTree.ParseError):
        return None
    return None if None in names else [name for name in dict.fromkeys(texts_in(names)) if name != "DontCare"]


def class_list_near(root: str, places: Iterable[str]) -> str:
    """The file that names YOLO's classes: with the boxes, or in the nearest folder that has one."""
    paths = (os.path.normpath(os.path.join(root, place)) for place in places if place.endswith(".txt"))
    holders, above = sorted(set(map(os.path.dirname, paths))), os.path.dirname(root)
    nearest = *holders, root, *map(os.path.dirname, holders), above, os.path.dirname(above)
    for folder in nearest if holders else ():
        lists = {}
        for path in entries(folder, False, CLASS_LIST.fullmatch):
            text = "\n".join(names_in(path, None))
            if re.search(r"(?m)^names:", text) or not path.lower().endswith("ml"):
                lists[text] = Reading(path, path, {"data.class_names": path})
        if found := [each for each in lists.values() if each.value.endswith("ml")] or list(lists.values()):
            return choose("list of classes", found, folder)
    return ""
