kind: shards
