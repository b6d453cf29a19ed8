backend: open_clip
name: null
