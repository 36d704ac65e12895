"""The quantization algorithms, one in each file with its recipe settings and its mathematics.

An algorithm works on float32 tensors and knows nothing of models. A weight is `[N, K]`, for N outputs and K inputs.
"""
