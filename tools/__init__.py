"""The `hvdarts` subcommands check, describe, export, pack, report and study."""
