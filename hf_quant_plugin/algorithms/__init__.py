"""Functions of tensors, one file per paper. They know nothing of models, and work in float32."""
