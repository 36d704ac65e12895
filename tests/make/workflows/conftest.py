from support.hub import base, cli, data, hub, no_plot, packed, real_plot  # noqa: F401
