"""From a name, a text or a folder to checked wiring."""
