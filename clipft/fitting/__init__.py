"""`clipft fit`: one measured recipe for each kind of task, at the length that the time allows."""
