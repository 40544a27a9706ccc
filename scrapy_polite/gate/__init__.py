"""Lines of waiting requests, the lanes that they leave by, and their timers."""
