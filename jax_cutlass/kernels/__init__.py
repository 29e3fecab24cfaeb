"""Each kernel family: its CUDA headers, the lines that instantiate them, and its launch recipe."""
