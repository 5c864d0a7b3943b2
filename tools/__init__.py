"""Implements these `hvdarts` subcommands: check, describe, export, pack, report and study."""
