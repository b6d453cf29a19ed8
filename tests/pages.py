"""A web page that clipft wrote, read back."""

import base64
import io
from html.parser import HTMLParser
from pathlib import Path

from PIL import Image


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        sources = (attributes["src"].partition(",")[2] for tag, attributes in self.tags if tag == "img")
        return [Image.open(io.BytesIO(base64.b64decode(source))) for source in sources]
