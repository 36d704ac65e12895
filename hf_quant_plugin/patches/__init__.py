"""Every patch of transformers and PEFT. Each wrapper steps aside unless the checkpoint or the config is ours."""
