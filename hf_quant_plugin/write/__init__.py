"""The write layer: a quantized model as files, in a folder or for a runtime such as vLLM or llama.cpp."""
