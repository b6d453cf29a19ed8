"""A detector's file of boxes for one picture: YOLO's or KITTI's lines, Pascal VOC's XML, LabelMe's JSON."""

import json
import os
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from clipft.data.io_errors import reading
from clipft.data.sources.cells import texts_in
from clipft.data.sources.choice import Reading, choose
from clipft.data.sources.encoding import decode_text
from clipft.data.sources.labels import names_in
from clipft.data.sources.storage import archives
from clipft.util.units import MIB

# A class's number comes before shares of the picture. Before pixels, a number could be a corner.
_NUMBERED = re.compile(r"(\d+)(?:\.0*)?(?:\s+-?(?:[01]?[.,]\d+|[01]|\d(?:\.\d+)?e[-+]\d+)){4}(?:\s.*)?", re.I)
_NAMED = re.compile(r"([^\W\d].*?)(?:\s+-?[\d.]+){4,}")
_CLASS_LIST = re.compile(r"(?i).*\.(ya?ml|names|labels)|(class(es|_?names)|labels?)\.txt")
_LARGEST = 64 * MIB  # LabelMe's files hold the picture too


def path_of(root: str, place: str, image: str) -> str:
    """`place` is like `labels/train/*.txt`."""
    folder, _, suffix = place.rpartition("*")
    return os.path.normpath(os.path.join(root, folder, os.path.splitext(image)[0] + suffix))


def classes_in(path: str, encoding: str | None = None) -> list[str] | None:
    """The class of each box, once. None if the file holds something else."""
    with reading(path), archives.open_file(path) as file:
        text, suffix = decode_text(file.read(_LARGEST), encoding, []).strip(), path[-4:].lower()
    try:
        if suffix == "json":
            names = [shape["label"] for shape in json.loads(text)["shapes"]]
        elif suffix == ".xml":
            root = ElementTree.fromstring(text)
            names = (
                [box.findtext("name") for box in root.findall("object")]
                if root.tag == "annotation"
                else [None]
            )
        else:
            lines = (
                _NUMBERED.fullmatch(line) or _NAMED.fullmatch(line) for line in texts_in(text.split("\n"))
            )
            names = [line and line[1] for line in lines]
    except (ValueError, TypeError, KeyError, RecursionError, ElementTree.ParseError):
        return None
    return None if None in names else [name for name in dict.fromkeys(texts_in(names)) if name != "DontCare"]


def class_list_near(root: str, holders: Sequence[str]) -> str:
    """The file that names YOLO's classes: with the boxes, or in the nearest folder that has one."""
    above = os.path.dirname(root)
    for folder in (*holders, root, *map(os.path.dirname, holders), above, os.path.dirname(above)):
        names = sorted(name for name, is_dir in archives.list_folder(folder) if not is_dir and name[0] != ".")
        lists = {}
        for path in (os.path.join(folder, name) for name in names if _CLASS_LIST.fullmatch(name)):
            text = "\n".join(names_in(path, None))
            if re.search(r"(?m)^names:", text) or not path.lower().endswith("ml"):
                lists[text] = Reading(path, path, {"data.class_names": path})
        if found := [each for each in lists.values() if each.value.endswith("ml")] or list(lists.values()):
            return choose("list of classes", found, folder)
    return ""
