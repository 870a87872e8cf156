"""Time the steps on the device, and work out where the time goes."""
