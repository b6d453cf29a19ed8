dtype: fp16
