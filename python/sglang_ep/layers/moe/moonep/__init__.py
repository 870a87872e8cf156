"""MoonEP: balance with prefetch slots, which hold copies of hot experts."""
