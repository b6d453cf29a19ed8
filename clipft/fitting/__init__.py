"""`clipft fit`: try recipes on a part of the training data, then train the best one on all of it."""
