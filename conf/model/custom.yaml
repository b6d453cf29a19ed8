backend: custom
name: null
