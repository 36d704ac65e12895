from support.hub import no_plot  # noqa: F401
