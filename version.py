"""The version number of hvdarts. Raise it with every release."""

VERSION = "0.4.0"
