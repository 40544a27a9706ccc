"""POLITE_FAILURES_FILE and POLITE_REPLAY_FILE: given-up requests, as lines of JSON."""
