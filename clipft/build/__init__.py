"""The only place that turns a whole config into objects."""

from clipft.build.model import preprocessing

__all__ = ["preprocessing"]
