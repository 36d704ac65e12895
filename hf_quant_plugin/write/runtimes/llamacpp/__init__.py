"""Writing a checkpoint as a GGUF file for llama.cpp, without rounding its weights again."""
