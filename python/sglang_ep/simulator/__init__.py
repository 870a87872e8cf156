"""Estimate what each way of balancing would gain on a recorded load, and recommend one."""
