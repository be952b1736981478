"""Triton kernels. They depend on torch and Triton alone."""
