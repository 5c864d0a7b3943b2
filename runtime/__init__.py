"""The process and its machine: exits, signals, the watchdog, the device and start-up checks."""
