"""Which experts to keep in the prefetch slots, for steps that have not come yet."""
