"""One method per file: its settings and its mathematics. They know nothing of models, and work in float32."""
