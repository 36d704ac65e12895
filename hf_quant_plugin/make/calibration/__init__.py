"""Running a plan on a model: `runner` orders the `passes`, which compute with what the `engine` gives them."""
