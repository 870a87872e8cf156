"""The `sglang-ep` command. `main` declares its options, and each subcommand's module is imported when it runs."""
