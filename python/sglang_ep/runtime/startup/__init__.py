"""The start-up check: before a server serves, its MoE blocks must give what a plain computation does."""
