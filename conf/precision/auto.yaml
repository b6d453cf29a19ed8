dtype: auto
