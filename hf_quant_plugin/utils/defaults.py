"""The defaults that several layers share. The command's `--help` shows them, so this module imports nothing."""

#: The recipe that runs when the user names none.
DEFAULT_PRESET = "W4A16"
#: The size of the largest weight file that is written, unless the user sets another.
MAX_SHARD_SIZE = "5GB"
