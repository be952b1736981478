"""The Python side of the GPU engine. Nothing here imports Triton until a kernel is needed."""
