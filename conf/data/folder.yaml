kind: folder
