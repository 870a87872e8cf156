"""MoonEP: prefetch slots, which hold copies of other ranks' hot experts."""
