from support.hub import base, cli, data, hub, packed  # noqa: F401
