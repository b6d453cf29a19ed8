mode: last
