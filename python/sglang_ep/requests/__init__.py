"""Balance the requests over the DP ranks: what a batch costs, where to cut it, and which rank gets a request."""
