"""Prepacked, quantized and fused layers, KV caches, CUDA graphs, and every private call into torch."""
