"""The `deepseek-v3` command. Each subcommand is also a function."""
