"""Attention in linear memory, on the GPU and TPU kernels that JAX maintains."""
