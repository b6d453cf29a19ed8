"""Tables of pictures: delimited text, JSON, Parquet and workbooks."""
