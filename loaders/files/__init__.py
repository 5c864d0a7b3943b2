"""Images where they are stored: finding them, remembering them, reading and decoding one."""
