"""Folders of pictures, with their captions in tables, in files beside them or in the folders' names."""
