from hub.support import base, cli, data, hub, packed  # noqa: F401
