"""Process and machine handling: exit codes, signals, the watchdog, devices and start-up checks."""
