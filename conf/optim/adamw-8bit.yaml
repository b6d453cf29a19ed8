name: adamw-8bit
