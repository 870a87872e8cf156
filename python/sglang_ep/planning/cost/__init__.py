"""How long a layer takes on a GPU, and what a copy or a move costs."""
