"""MoonEP: balance every batch, by splitting routes over replicas and prefetching hot experts."""
