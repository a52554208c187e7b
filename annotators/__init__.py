"""Arrays in, annotations out. Needs PyTorch and transformers, but no Ray and no video library."""
