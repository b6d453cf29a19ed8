dtype: fp32
