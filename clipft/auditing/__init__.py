"""`clipft audit`: wrong labels and captions, copies, leaks and outliers."""
