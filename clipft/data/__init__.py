"""The data stream: sources, their indexes, the sample order, and the decoding workers."""
